from foothill._torchair.logger import logger
