from foothill._testing.case import TestCase, run_tests
