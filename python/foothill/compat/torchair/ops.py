from foothill._torchair.ops import (
    npu_create_tagged_event,
    npu_print,
    npu_record_tagged_stream,
    npu_tagged_event_record,
    npu_tagged_event_wait,
    record,
    wait,
)
