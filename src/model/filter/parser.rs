//! The grammar of filter expressions. `not` binds closest, then `and`, then `or`.

use regex::RegexBuilder;

use super::{Expression, FieldShape, Test};
use crate::runtime::error::{Error, Quoted, Result, ensure, error};

const MAX_BYTES: usize = 8 << 10;
const MAX_DEPTH: usize = 32;
const MAX_REGEXES: usize = 16;
/// For all of a filter's regular expressions together, and as much again for their caches.
const REGEX_BYTES: usize = 1 << 20;

struct FilterParser<'a> {
    rest: &'a str,
    fields: &'a [(&'a str, FieldShape)],
    regexes: usize,
    bytes_for_each: usize,
}

pub(super) fn parse(text: &str, fields: &[(&str, FieldShape)]) -> Result<Expression> {
    ensure!(
        text.len() <= MAX_BYTES,
        TooLarge,
        "the filter is over {MAX_BYTES} bytes"
    );
    let bytes_for_each = REGEX_BYTES / text.matches("matches").count().clamp(1, MAX_REGEXES);
    let mut parser = FilterParser {
        rest: text,
        fields,
        regexes: 0,
        bytes_for_each,
    };
    let expression = parser.alternatives(0)?;
    if parser.rest.trim().is_empty() {
        Ok(expression)
    } else {
        Err(parser.expected("and, or, or the end"))
    }
}

impl<'a> FilterParser<'a> {
    fn alternatives(&mut self, depth: usize) -> Result<Expression> {
        let mut any = Vec::new();
        while any.is_empty() || self.keywords("or") {
            let mut all = vec![self.term(depth)?];
            while self.keywords("and") {
                all.push(self.term(depth)?);
            }
            any.push(Expression::All(all));
        }
        Ok(Expression::Any(any))
    }

    fn term(&mut self, depth: usize) -> Result<Expression> {
        ensure!(
            depth < MAX_DEPTH,
            TooLarge,
            "the filter is nested more than {MAX_DEPTH} deep"
        );
        if self.keywords("not") {
            return Ok(negated(self.term(depth + 1)?, true));
        }
        if !self.symbol("(") {
            return self.comparison();
        }
        let inner = self.alternatives(depth + 1)?;
        if self.symbol(")") {
            Ok(inner)
        } else {
            Err(self.expected(")"))
        }
    }

    fn comparison(&mut self) -> Result<Expression> {
        let start = self.rest;
        let value = self.value()?;
        let outside = self.keywords("not in");
        if outside || self.keywords("in") {
            return Ok(negated(
                Expression::testing(self.fields, self.selector()?, Test::Contains(value))?,
                outside,
            ));
        }
        self.rest = start;
        let path = self.selector()?;
        let differs = self.symbol("!=");
        let (test, inverted) = if differs || self.symbol("==") {
            (Test::Equals(self.value()?), differs)
        } else if self.keywords("is empty") {
            (Test::IsEmpty, false)
        } else if self.keywords("is not empty") {
            (Test::IsEmpty, true)
        } else {
            let inverted = self.keywords("not");
            (self.text_test()?, inverted)
        };
        Ok(negated(
            Expression::testing(self.fields, path, test)?,
            inverted,
        ))
    }

    fn text_test(&mut self) -> Result<Test> {
        if self.keywords("contains") {
            return self.value().map(Test::Contains);
        }
        if !self.keywords("matches") {
            return Err(self.expected("==, !=, in, contains, matches or is empty"));
        }
        self.regexes += 1;
        ensure!(
            self.regexes <= MAX_REGEXES,
            TooLarge,
            "the filter has over {MAX_REGEXES} regular expressions"
        );
        let pattern = self.value()?;
        let regex = RegexBuilder::new(&pattern)
            .size_limit(self.bytes_for_each)
            .dfa_size_limit(self.bytes_for_each)
            .build();
        regex.map(Test::Matches).map_err(|_| {
            error!(
                Invalid,
                "{} is not a usable regular expression, or is too complex",
                Quoted(&pattern)
            )
        })
    }

    /// `Service.Meta.version`, or `Service.Meta["any key"]`.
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
            while self.symbol("[") {
                path.push(self.value()?);
                if !self.symbol("]") {
                    return Err(self.expected("]"));
                }
            }
            if !self.rest.starts_with('.') {
                return Ok(path);
            }
        }
    }

    /// In double quotes with JSON's escapes, in backticks as it stands, or a bare word.
    fn value(&mut self) -> Result<String> {
        if self.symbol("`") {
            let (text, rest) = self
                .rest
                .split_once('`')
                .ok_or_else(|| self.expected("a closing `"))?;
            self.rest = rest;
            return Ok(text.into());
        }
        if self.rest.starts_with('"') {
            let mut texts = serde_json::Deserializer::from_str(self.rest).into_iter::<String>();
            let text = texts.next().and_then(|text| text.ok());
            let text =
                text.ok_or_else(|| self.expected("text with a closing quote and valid escapes"))?;
            self.rest = &self.rest[texts.byte_offset()..];
            return Ok(text);
        }
        Some(self.word())
            .filter(|word| !word.is_empty())
            .map(Into::into)
            .ok_or_else(|| self.expected("a value"))
    }

    fn word(&mut self) -> &'a str {
        let ends = |letter: char| !letter.is_alphanumeric() && !"_-./".contains(letter);
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(ends).unwrap_or(text.len()));
        self.rest = rest;
        word
    }

    /// Takes all of `words`, or nothing.
    fn keywords(&mut self, words: &str) -> bool {
        let start = self.rest;
        let found = words.split(' ').all(|word| self.word() == word);
        self.rest = if found { self.rest } else { start };
        found
    }

    fn symbol(&mut self, symbol: &str) -> bool {
        self.rest = self.rest.trim_start();
        self.rest
            .strip_prefix(symbol)
            .map(|rest| self.rest = rest)
            .is_some()
    }

    fn expected(&self, what: &str) -> Error {
        match self.rest.trim() {
            "" => error!(Invalid, "expected {what} at the end of the filter"),
            rest => error!(Invalid, "expected {what} at {}", Quoted(rest)),
        }
    }
}

fn negated(expression: Expression, inverted: bool) -> Expression {
    if inverted {
        Expression::Not(Box::new(expression))
    } else {
        expression
    }
}
