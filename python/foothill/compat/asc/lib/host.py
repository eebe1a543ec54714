from foothill._asc.enums import CubeFormat, TPosition
from foothill._asc.host import (
    CoreMemType,
    DataType,
    MatmulApiTiling,
    MatrixTraverse,
    MultiCoreMatmulTiling,
    PlatformAscendC,
    get_ascendc_platform,
)
