from foothill._torch_npu.testing.testcase import TestCase, run_tests
