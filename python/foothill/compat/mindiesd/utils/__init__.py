from . import get_platform
from .exception import ParametersInvalid
