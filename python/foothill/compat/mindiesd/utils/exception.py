from foothill._mindiesd.errors import ParametersInvalid
