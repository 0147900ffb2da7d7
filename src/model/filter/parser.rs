//! A recursive-descent parser for filter expressions. `not` has the highest precedence, then `and`,
//! then `or`.

use regex::RegexBuilder;

use super::{Expression, FieldType, Operator};
use crate::runtime::error::{Error, Quoted, Result, ensure, error};

/// The maximum length of a filter's text: 8 KiB.
const MAX_BYTES: usize = 8 << 10;
/// The deepest nesting of parentheses and `not`. The limit keeps the recursion from overflowing the
/// stack.
const MAX_DEPTH: usize = 32;
/// The maximum number of regular expressions in one filter.
const MAX_REGEXES: usize = 16;
/// The size limit, in bytes, for all of a filter's compiled regular expressions together. Their DFA
/// caches have a separate limit of the same size.
const REGEX_MEMORY_BUDGET: usize = 1 << 20;

struct FilterParser<'a> {
    /// The input that has not been consumed yet.
    rest: &'a str,
    /// The fields that the filter may select.
    fields: &'a [(&'a str, FieldType)],
    regex_count: usize,
    /// Each regular expression's share of `REGEX_MEMORY_BUDGET`.
    bytes_per_regex: usize,
}

/// Parses `text` as a filter that may select `fields`.
pub(super) fn parse(text: &str, fields: &[(&str, FieldType)]) -> Result<Expression> {
    ensure!(
        text.len() <= MAX_BYTES,
        TooLarge,
        "the filter is over {MAX_BYTES} bytes"
    );
    // Every regular expression follows the keyword `matches`, so counting that word gives an upper
    // bound on their number.
    let bytes_per_regex =
        REGEX_MEMORY_BUDGET / text.matches("matches").count().clamp(1, MAX_REGEXES);
    let mut parser = FilterParser {
        rest: text,
        fields,
        regex_count: 0,
        bytes_per_regex,
    };
    let expression = parser.or_expression(0)?;
    if parser.rest.trim().is_empty() {
        Ok(expression)
    } else {
        Err(parser.expected("`and`, `or` or the end of the filter"))
    }
}

impl<'a> FilterParser<'a> {
    /// Parses terms joined by `and` and `or`.
    fn or_expression(&mut self, depth: usize) -> Result<Expression> {
        let mut or_operands = Vec::new();
        while or_operands.is_empty() || self.eat_keywords("or") {
            let mut and_operands = vec![self.term(depth)?];
            while self.eat_keywords("and") {
                and_operands.push(self.term(depth)?);
            }
            or_operands.push(Expression::All(and_operands));
        }
        Ok(Expression::Any(or_operands))
    }

    /// Parses a negation, an expression in parentheses, or a comparison.
    fn term(&mut self, depth: usize) -> Result<Expression> {
        ensure!(
            depth < MAX_DEPTH,
            TooLarge,
            "the filter is nested more than {MAX_DEPTH} deep"
        );
        if self.eat_keywords("not") {
            return Ok(negate_if(self.term(depth + 1)?, true));
        }
        if !self.eat_symbol("(") {
            return self.comparison();
        }
        let inner = self.or_expression(depth + 1)?;
        if self.eat_symbol(")") {
            Ok(inner)
        } else {
            Err(self.expected(")"))
        }
    }

    /// Parses `<value> [not] in <selector>`, or a selector followed by an operator.
    fn comparison(&mut self) -> Result<Expression> {
        let start = self.rest;
        let value = self.value()?;
        let is_not_in = self.eat_keywords("not in");
        if is_not_in || self.eat_keywords("in") {
            return Ok(negate_if(
                Expression::comparison(self.fields, self.selector()?, Operator::Contains(value))?,
                is_not_in,
            ));
        }
        // This is not an `in` comparison, so backtrack and parse the first token as a selector.
        self.rest = start;
        let path = self.selector()?;
        let is_not_equal = self.eat_symbol("!=");
        let (operator, inverted) = if is_not_equal || self.eat_symbol("==") {
            (Operator::Equals(self.value()?), is_not_equal)
        } else if self.eat_keywords("is empty") {
            (Operator::IsEmpty, false)
        } else if self.eat_keywords("is not empty") {
            (Operator::IsEmpty, true)
        } else {
            let inverted = self.eat_keywords("not");
            (self.text_operator()?, inverted)
        };
        Ok(negate_if(
            Expression::comparison(self.fields, path, operator)?,
            inverted,
        ))
    }

    /// Parses `contains <value>` or `matches <value>`.
    fn text_operator(&mut self) -> Result<Operator> {
        if self.eat_keywords("contains") {
            return self.value().map(Operator::Contains);
        }
        if !self.eat_keywords("matches") {
            return Err(self.expected("==, !=, in, contains, matches or is empty"));
        }
        self.regex_count += 1;
        ensure!(
            self.regex_count <= MAX_REGEXES,
            TooLarge,
            "the filter has over {MAX_REGEXES} regular expressions"
        );
        let pattern = self.value()?;
        let regex = RegexBuilder::new(&pattern)
            .size_limit(self.bytes_per_regex)
            .dfa_size_limit(self.bytes_per_regex)
            .build();
        regex.map(Operator::Matches).map_err(|_| {
            error!(
                Invalid,
                "{} is not a usable regular expression, or is too complex",
                Quoted(&pattern)
            )
        })
    }

    /// Parses a field selector, such as `Service.Meta.version` or `Service.Meta["any key"]`, into
    /// its segments.
    fn selector(&mut self) -> Result<Vec<String>> {
        let mut path = Vec::new();
        loop {
            let word = self.word();
            let word = if path.is_empty() {
                Some(word)
            } else {
                word.strip_prefix('.')
            };
            let word = word
                .filter(|word| !word.is_empty())
                .ok_or_else(|| self.expected("a field"))?;
            path.extend(word.split('.').map(String::from));
            while self.eat_symbol("[") {
                path.push(self.value()?);
                if !self.eat_symbol("]") {
                    return Err(self.expected("]"));
                }
            }
            if !self.rest.starts_with('.') {
                return Ok(path);
            }
        }
    }

    /// Parses a value: a double-quoted string with JSON escapes, a raw string in backticks, or an
    /// unquoted word.
    fn value(&mut self) -> Result<String> {
        if self.eat_symbol("`") {
            let (text, rest) = self
                .rest
                .split_once('`')
                .ok_or_else(|| self.expected("a closing `"))?;
            self.rest = rest;
            return Ok(text.into());
        }
        if self.rest.starts_with('"') {
            let mut strings = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
            let text = strings.next().and_then(|text| text.ok());
            let text =
                text.ok_or_else(|| self.expected("text with a closing quote and valid escapes"))?;
            self.rest = &self.rest[strings.byte_offset()..];
            return Ok(text);
        }
        Some(self.word())
            .filter(|word| !word.is_empty())
            .map(Into::into)
            .ok_or_else(|| self.expected("a value"))
    }

    /// Skips whitespace, then consumes and returns an unquoted word, which may be empty.
    fn word(&mut self) -> &'a str {
        let ends_word = |ch: char| !ch.is_alphanumeric() && !"_-./".contains(ch);
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(ends_word).unwrap_or(text.len()));
        self.rest = rest;
        word
    }

    /// Consumes the space-separated `words` and returns true if they all come next. Otherwise
    /// consumes nothing.
    fn eat_keywords(&mut self, words: &str) -> bool {
        let start = self.rest;
        let all_match = words.split(' ').all(|word| self.word() == word);
        if !all_match {
            self.rest = start;
        }
        all_match
    }

    /// Skips whitespace, then consumes `symbol` and returns true if it comes next.
    fn eat_symbol(&mut self, symbol: &str) -> bool {
        self.rest = self.rest.trim_start();
        let Some(rest) = self.rest.strip_prefix(symbol) else {
            return false;
        };
        self.rest = rest;
        true
    }

    /// Returns a syntax error that says that `what` was expected at the current position.
    fn expected(&self, what: &str) -> Error {
        match self.rest.trim() {
            "" => error!(Invalid, "expected {what} at the end of the filter"),
            rest => error!(Invalid, "expected {what} at {}", Quoted(rest)),
        }
    }
}

fn negate_if(expression: Expression, inverted: bool) -> Expression {
    if inverted {
        Expression::Not(Box::new(expression))
    } else {
        expression
    }
}
