from foothill import _operators

globals().update(_operators.atb_operators())
