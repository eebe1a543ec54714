from foothill._flops import FlopsCounter
