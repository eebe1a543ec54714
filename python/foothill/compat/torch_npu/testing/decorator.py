from foothill._testing.variants import Dtypes, Formats, instantiate_tests
