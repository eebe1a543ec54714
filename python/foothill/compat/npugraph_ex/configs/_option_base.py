from foothill._torchair.configs.options import SavedOption as OptionValue

CallableValue = OptionValue
DeprecatedValue = OptionValue
DictOptionValue = OptionValue
FileValue = OptionValue
IntListValue = OptionValue
IntRangeValue = OptionValue
MustExistedFileAddr = OptionValue
MustExistedPathValue = OptionValue
RegexValue = OptionValue
StrOptionValue = OptionValue
