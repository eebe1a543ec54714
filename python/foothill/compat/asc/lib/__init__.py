from . import host, runtime
