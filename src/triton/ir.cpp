#include "triton/ir.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <utility>

#include "support/check.h"

namespace foothill::triton {
namespace {

constexpr auto kNowhere = std::string_view::npos;

bool is_digit(char c) { return c >= '0' && c <= '9'; }

class Scanner {
 public:
  explicit Scanner(std::string_view text) : rest_(text) {}

  /// The next character that is neither a space nor in a comment, or 0 at the end.
  char peek() {
    while (!rest_.empty()) {
      if (rest_.starts_with("//")) {
        skip_line();
      } else if (rest_[0] == ' ' || rest_[0] == '\n') {
        rest_.remove_prefix(1);
      } else {
        return rest_[0];
      }
    }
    return 0;
  }

  std::string_view skip_line() { return take(std::min(rest_.find('\n'), rest_.size())); }

  bool accept(std::string_view token) {
    peek();
    if (!rest_.starts_with(token)) return false;
    take(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!accept(token)) refuse(token);
  }

  std::string_view word() {
    peek();
    const auto is_part = [](unsigned char c) {
      return std::isalnum(c) != 0 || std::string_view("%^#_$.-").find(c) != kNowhere;
    };
    const std::size_t length = std::ranges::find_if_not(rest_, is_part) - rest_.begin();
    if (length == 0) refuse("a name");
    return take(length);
  }

  std::int64_t number(int base = 10, std::size_t most_digits = kNowhere) {
    peek();
    const std::string_view digits = rest_.substr(0, most_digits);
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value, base);
    if (error != std::errc()) refuse("a number");
    take(end - digits.begin());
    return value;
  }

  std::string quoted() {
    expect("\"");
    std::string text;
    while (!rest_.starts_with('"')) {
      if (rest_.empty()) refuse("the end of a string");
      const char c = take(1)[0];
      const bool is_code = c == '\\' && !rest_.starts_with('\\');
      text += is_code ? static_cast<char>(number(16, 2)) : c == '\\' ? take(1)[0] : c;
    }
    take(1);
    return text;
  }

  /// Everything up to a comma or a closing bracket that is in no bracket or string of its own.
  std::string_view item() {
    peek();
    const std::string_view start = rest_;
    for (int depth = 0; peek() != 0;) {
      if (rest_[0] == '"') {
        quoted();
      } else if (!accept("->")) {
        const bool closes = std::string_view(")]}>").find(rest_[0]) != kNowhere;
        if (depth == 0 && (closes || rest_[0] == ',')) break;
        depth += closes ? -1 : std::string_view("([{<").find(rest_[0]) != kNowhere;
        take(1);
      }
    }
    return start.substr(0, start.size() - rest_.size());
  }

  /// Calls `read()` for each item of a list whose opening bracket has been taken.
  template <class Read>
  void list(std::string_view closing, const Read& read) {
    if (accept(closing)) return;
    do {
      read();
    } while (accept(","));
    expect(closing);
  }

 private:
  std::string_view take(std::size_t length) {
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail("Triton's IR must have ", expected, " here, but has '", rest_.substr(0, 60), "'");
  }

  std::string_view rest_;
};

Element element_named(std::string_view name) {
  using enum Element;
  static const std::map<std::string_view, Element> kElements{
      {"i1", kBool},       {"i8", kInt8},       {"i16", kInt16},   {"i32", kInt32},
      {"i64", kInt64},     {"f8E4M3FN", kE4M3}, {"f8E5M2", kE5M2}, {"f16", kFloat16},
      {"bf16", kBFloat16}, {"f32", kFloat32},   {"f64", kFloat64}};
  // Only a tensor descriptor's integers have a sign.
  const auto found =
      kElements.find(name.starts_with('s') || name.starts_with('u') ? name.substr(1) : name);
  if (found == kElements.end()) {
    throw Unsupported("the type " + std::string(name) + " is not implemented");
  }
  return found->second;
}

class Parser {
 public:
  explicit Parser(std::string_view text) : scanner_(text) {
    // Locations have aliases, most of which are defined after the module.
    for (Scanner lines(text); lines.peek() != 0; lines.skip_line()) {
      if (lines.peek() != '#') continue;
      const std::string_view alias = lines.word();
      if (lines.accept("= loc(")) locations_[alias] = lines.item();
    }
  }

  Operation module() {
    while (scanner_.peek() == '#') scanner_.skip_line();
    return operation();
  }

 private:
  Type type() {
    if (scanner_.accept("tensor<")) return block_type();
    if (!scanner_.accept("!tt.ptr<") && !scanner_.accept("!tt.tensordesc<")) {
      return {element_named(scanner_.word())};
    }
    Type target;
    if (is_digit(scanner_.peek())) {
      target = block_type();  // From Triton 3.8 on, a descriptor has no "tensor<" of its own.
    } else {
      target = type();
      if (scanner_.accept(",")) scanner_.number();  // The address space.
      scanner_.expect(">");
    }
    if (target.shape.rank == 0) return {Element::kPointer, {}, target.element};
    return {Element::kPointer, {1, {kWindowWords}}, target.element, true};
  }

  Type block_type() {
    Shape shape;
    while (is_digit(scanner_.peek())) {
      if (shape.rank == kMaxRank) throw Unsupported("blocks of over 8 axes are not implemented");
      const std::int64_t size = shape.sizes[shape.rank++] = scanner_.number();
      require(size > 0 && size <= kMaxElements && shape.count() <= kMaxElements,
              "a block must have 1 to ", kMaxElements, " elements, but has ", shape.count());
      scanner_.expect("x");
    }
    Type block = type();
    block.shape = shape;
    scanner_.expect(">");
    return block;
  }

  std::vector<Type> types() {
    if (!scanner_.accept("(")) return {type()};
    std::vector<Type> found;
    scanner_.list(")", [&] { found.push_back(type()); });
    return found;
  }

  /// A location is a file and a line, an alias, or a variable's name around one of those.
  Site site_at(std::string_view location) const {
    Scanner scanner(location);
    if (scanner.peek() == '#') {
      const auto found = locations_.find(scanner.word());
      return found == locations_.end() ? Site{} : site_at(found->second);
    }
    if (scanner.peek() != '"') return {};
    std::string name = scanner.quoted();
    if (scanner.accept(":")) return {std::move(name), static_cast<int>(scanner.number())};
    return scanner.accept("(") ? site_at(scanner.item()) : Site{};
  }

  Site site() {
    if (!scanner_.accept("loc(")) return {};
    const std::string_view location = scanner_.item();
    scanner_.expect(")");
    return site_at(location);
  }

  void read_results(Operation& op) {
    if (scanner_.peek() != '%') return;
    scanner_.list("=", [&] {
      const std::string name(scanner_.word());
      if (!scanner_.accept(":")) return op.results.push_back(name);
      for (std::int64_t i = 0, count = scanner_.number(); i < count; ++i) {
        op.results.push_back(name + "#" + std::to_string(i));
      }
    });
  }

  void read_attributes(Operation& op, std::string_view closing) {
    scanner_.list(closing, [&] {
      std::string& value = op.attributes[std::string(scanner_.word())];
      if (scanner_.accept("=")) value = scanner_.item();
    });
  }

  BasicBlock block() {
    BasicBlock block;
    if (scanner_.peek() == '^') {
      block.label = scanner_.word();
      if (scanner_.accept("(")) {
        scanner_.list(")", [&] {
          block.arguments.emplace_back(scanner_.word());
          scanner_.expect(":");
          block.argument_types.push_back(type());
          site();
        });
      }
      scanner_.expect(":");
    }
    while (scanner_.peek() != '^' && scanner_.peek() != '}') {
      block.operations.push_back(operation());
    }
    return block;
  }

  Region region() {
    Region blocks;
    for (scanner_.expect("{"); !scanner_.accept("}");) blocks.push_back(block());
    return blocks;
  }

  Operation operation() {
    Operation op;
    read_results(op);
    op.name = scanner_.quoted();
    scanner_.expect("(");
    scanner_.list(")", [&] { op.operands.emplace_back(scanner_.word()); });
    if (scanner_.accept("[")) {
      scanner_.list("]", [&] { op.successors.emplace_back(scanner_.word()); });
    }
    if (scanner_.accept("<{")) read_attributes(op, "}>");
    if (scanner_.accept("(")) scanner_.list(")", [&] { op.regions.push_back(region()); });
    if (scanner_.accept("{")) read_attributes(op, "}");
    scanner_.expect(":");
    op.operand_types = types();
    scanner_.expect("->");
    op.result_types = types();
    op.site = site();
    if (op.name == "tt.extern_elementwise") op.name = "extern." + op.text("symbol");
    if ((op.name == "tt.load" || op.name == "tt.store") && op.operand_types.at(0).is_window) {
      op.name.replace(0, 2, "window");
    }
    return op;
  }

  Scanner scanner_;
  std::map<std::string_view, std::string_view> locations_;
};

}  // namespace

std::string Site::described() const {
  return file.substr(file.rfind('/') + 1) + ":" + std::to_string(line);
}

std::string_view Operation::raw(std::string_view key) const {
  const auto found = attributes.find(key);
  require(found != attributes.end(), name, " must have the attribute ", key);
  return found->second;
}

std::int64_t Operation::integer(std::string_view key) const {
  const std::string_view value = raw(key);
  return value == "true" || value == "false" ? value == "true" : Scanner(value).number();
}

std::vector<std::int64_t> Operation::integers(std::string_view key) const {
  Scanner scanner(raw(key));
  scanner.expect("array<");
  scanner.word();
  scanner.accept(":");
  std::vector<std::int64_t> values;
  scanner.list(">", [&] { values.push_back(scanner.number()); });
  return values;
}

std::string Operation::text(std::string_view key) const {
  Scanner scanner(raw(key));
  scanner.accept("@");
  return scanner.peek() == '"' ? scanner.quoted() : std::string(scanner.word());
}

std::vector<Operation> parse_module(std::string_view text) {
  Operation module = Parser(text).module();
  return std::move(module.regions.at(0).at(0).operations);
}

}  // namespace foothill::triton
