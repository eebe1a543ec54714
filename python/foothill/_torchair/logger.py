"""`torchair.logger`."""

import functools
import logging
import os
import sys
from typing import Any

_EVENT = 35


def _event(message: str, *args: Any, **kwargs: Any) -> None:
    logger.log(_EVENT, message, *args, **kwargs)


@functools.cache
def _warning_once(message: str) -> None:
    logger.warning(message)


logging.addLevelName(_EVENT, "EVENT")
_handler = logging.StreamHandler(sys.stdout)
_handler.setFormatter(
    logging.Formatter("[%(levelname)s] TORCHAIR(%(process)d):%(asctime)s %(message)s")
)
logger = logging.getLogger("torchair")
logger.setLevel(logging.DEBUG if os.environ.get("TORCH_COMPILE_DEBUG") == "1" else logging.ERROR)
logger.addHandler(_handler)
vars(logger).update(event=_event, warning_once=_warning_once)
