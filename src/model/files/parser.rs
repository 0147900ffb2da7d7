//! A recursive-descent parser for both HCL 1 and JSON. HCL 1 is nearly a superset of JSON, so one
//! parser handles both.
//!
//! Existing crates do not fit. The HCL crates implement HCL 2, which rejects syntax that Consul
//! accepts, and a JSON parser would neither skip comments nor record the line of each value.

use std::collections::HashMap;

use crate::{
    model::document::{Document, Value},
    runtime::error::{Error, Quoted, Result, ensure, error},
};

/// The deepest nesting that is accepted. The limit keeps the recursion from overflowing the stack.
const MAX_DEPTH: usize = 32;

/// Parses a whole file. On failure, returns both the line number and the error.
pub(crate) fn parse(text: &str) -> Result<Document, (u32, Error)> {
    let mut parser = Parser::new(text);
    parser.file().map_err(|error| (parser.line, error))
}

/// Returns whether `text` has comments and nothing else. A file without any text does not count,
/// because it is more likely the result of a failed write.
pub(super) fn has_only_comments(text: &str) -> bool {
    !text.trim().is_empty() && matches!(Parser::new(text).peek(), Ok(None))
}

struct Parser<'a> {
    /// The input that has not been consumed yet.
    rest: &'a str,
    /// The current line number, starting at 1.
    line: u32,
    /// The current nesting depth, which may not exceed `MAX_DEPTH`.
    depth: usize,
}

impl<'a> Parser<'a> {
    fn new(text: &'a str) -> Self {
        Self {
            rest: text,
            line: 1,
            depth: 0,
        }
    }

    /// Parses a whole file: either one JSON object or list, or HCL entries without enclosing
    /// braces.
    fn file(&mut self) -> Result<Document> {
        let document = match self.peek()? {
            None => return Err(error!(Invalid, "the file is empty")),
            Some('{' | '[') => self.value()?,
            Some(_) => Document {
                line: self.line,
                value: self.entries(None)?,
            },
        };
        ensure!(
            self.peek()?.is_none(),
            Invalid,
            "unexpected text after the top-level value; put several entries in a [list]"
        );
        Ok(document)
    }

    fn value(&mut self) -> Result<Document> {
        let first = self.peek()?;
        let line = self.line;
        let value = match first {
            Some('{') => self.bracketed(|parser| parser.entries(Some(line)))?,
            Some('[') => self.bracketed(|parser| parser.items(line))?,
            Some('"') => Value::Text(self.string()?),
            Some('<') if self.rest.starts_with("<<") => Value::Text(self.heredoc()?),
            _ => self.scalar()?,
        };
        Ok(Document { line, value })
    }

    /// Consumes an opening bracket or brace, and parses the contents with `parse_inner`.
    fn bracketed(&mut self, parse_inner: impl FnOnce(&mut Self) -> Result<Value>) -> Result<Value> {
        self.advance(1);
        self.descend(parse_inner)
    }

    /// Runs `parse_inner` one nesting level deeper, and fails if that exceeds `MAX_DEPTH`.
    fn descend<T>(&mut self, parse_inner: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        ensure!(
            self.depth < MAX_DEPTH,
            TooLarge,
            "nested more than {MAX_DEPTH} levels deep"
        );
        self.depth += 1;
        let value = parse_inner(self)?;
        self.depth -= 1;
        Ok(value)
    }

    /// Parses attributes and blocks into a map. Inside braces, `opening_line` is the line of the
    /// opening brace, and parsing stops after the closing brace. At the top level it is `None`, and
    /// parsing continues to the end of the file.
    fn entries(&mut self, opening_line: Option<u32>) -> Result<Value> {
        let mut entries: Vec<(String, Document)> = Vec::new();
        let mut block_indexes: HashMap<String, usize> = HashMap::new();
        loop {
            match (self.peek()?, opening_line) {
                (None, None) => break,
                (None, Some(line)) => {
                    return Err(error!(Invalid, "the {{ on line {line} is never closed"));
                }
                (Some('}'), Some(_)) => {
                    self.advance(1);
                    break;
                }
                _ => {}
            }
            let key = self.key()?;
            if self.eat('=')? || self.eat(':')? {
                entries.push((key, self.value()?));
            } else {
                let block = self.block(&key)?;
                match block_indexes.get(&key) {
                    Some(&index) => {
                        let (_, earlier) = &mut entries[index];
                        add_block(earlier, block);
                    }
                    None => {
                        block_indexes.insert(key.clone(), entries.len());
                        entries.push((key, block));
                    }
                }
            }
            self.eat(',')?;
        }
        Ok(Value::Map(entries))
    }

    /// Parses a block's optional labels and its `{ … }` body. Labels become nested maps, so
    /// `a "b" { … }` is the same as `a { b { … } }`.
    fn block(&mut self, key: &str) -> Result<Document> {
        let line = self.line;
        match self.peek()? {
            Some('{') => self.value(),
            Some(first) if self.line == line && (first == '"' || first.is_alphabetic()) => {
                let label = self.key()?;
                let inner = self.descend(|parser| parser.block(key))?;
                Ok(Document {
                    line,
                    value: Value::Map(vec![(label, inner)]),
                })
            }
            _ => {
                self.line = line;
                Err(error!(Invalid, "expected = or {{ after {}", Quoted(key)))
            }
        }
    }

    /// Parses the items of a list and its closing bracket. `opening_line` is the line of the
    /// opening bracket.
    fn items(&mut self, opening_line: u32) -> Result<Value> {
        let mut items = Vec::new();
        while !self.eat(']')? {
            ensure!(
                !self.rest.is_empty(),
                Invalid,
                "the [ on line {opening_line} is never closed"
            );
            items.push(self.value()?);
            let separated = self.eat(',')? || matches!(self.peek()?, None | Some(']'));
            ensure!(
                separated,
                Invalid,
                "expected , or ] in the list from line {opening_line}, found {}",
                self.describe_next()
            );
        }
        Ok(Value::List(items))
    }

    fn key(&mut self) -> Result<String> {
        if self.rest.starts_with('"') {
            return self.string();
        }
        let word = self.word();
        ensure!(
            !word.is_empty(),
            Invalid,
            "expected a key, found {}",
            self.describe_next()
        );
        Ok(word.into())
    }

    /// Parses an unquoted value: `true`, `false`, `null` or a number.
    fn scalar(&mut self) -> Result<Value> {
        Ok(match self.word() {
            "" => {
                return Err(error!(
                    Invalid,
                    "expected a value, found {}",
                    self.describe_next()
                ));
            }
            "true" => Value::Bool(true),
            "false" => Value::Bool(false),
            "null" => Value::Null,
            // The error leaves the word out, because it may be a token that lacks its quotes.
            word => Value::Number(word.parse().map_err(|_| {
                error!(
                    Invalid,
                    "expected a number, true or false; text needs double quotes"
                )
            })?),
        })
    }

    /// Consumes and returns an unquoted word, which may be empty.
    fn word(&mut self) -> &'a str {
        let is_word_char = |ch: char| ch.is_alphanumeric() || "_-.+".contains(ch);
        self.advance(
            self.rest
                .find(|ch| !is_word_char(ch))
                .unwrap_or(self.rest.len()),
        )
    }

    /// Parses a double-quoted string, which must end on the line where it starts.
    fn string(&mut self) -> Result<String> {
        let mut escaped = false;
        let end = self.rest.bytes().skip(1).position(|byte| {
            let ends = matches!(byte, b'\n' | b'\r') || (byte == b'"' && !escaped);
            escaped = byte == b'\\' && !escaped;
            ends
        });
        // `end` is the length of the text after the opening quote, so the byte that ended the
        // search is at `end + 1`.
        let end = end.filter(|end| self.rest.as_bytes()[end + 1] == b'"');
        let end = end.ok_or_else(|| error!(Invalid, "a string is not closed on its line"))?;
        // HCL has the same escapes as JSON, so serde_json can decode the string. HCL also allows a
        // literal tab, which must be escaped first.
        serde_json::from_str(&self.advance(end + 2).replace('\t', r"\t")).map_err(|_| {
            error!(
                Invalid,
                r"a string holds a control character or a bad escape; write \\ for a backslash"
            )
        })
    }

    /// Parses a heredoc, `<<END … END`. The form `<<-END` also removes the closing line's
    /// indentation from every line.
    fn heredoc(&mut self) -> Result<String> {
        let mut lines = self.rest.split_inclusive('\n');
        let opening = lines.next().unwrap_or_default();
        let marker = opening.trim_start_matches(['<', '-']).trim();
        ensure!(
            !marker.is_empty(),
            Invalid,
            "<< must be followed by the heredoc's end marker"
        );
        let body: Vec<&str> = lines
            .clone()
            .take_while(|line| line.trim() != marker)
            .collect();
        let closing = lines.nth(body.len()).ok_or_else(|| {
            error!(
                Invalid,
                "the heredoc is never closed by a line {}",
                Quoted(marker)
            )
        })?;
        let indent = if opening.starts_with("<<-") {
            &closing[..closing.len() - closing.trim_start().len()]
        } else {
            ""
        };
        self.advance(
            opening.len() + body.iter().map(|line| line.len()).sum::<usize>() + closing.len(),
        );
        let unindent = |line: &&str| {
            format!(
                "{}\n",
                line.strip_prefix(indent)
                    .unwrap_or(line)
                    .trim_end_matches(['\r', '\n'])
            )
        };
        Ok(body.iter().map(unindent).collect())
    }

    /// Skips whitespace and comments, and returns the next character without consuming it.
    fn peek(&mut self) -> Result<Option<char>> {
        loop {
            self.advance(self.rest.len() - self.rest.trim_start().len());
            if self.rest.starts_with('#') || self.rest.starts_with("//") {
                self.advance(self.rest.find(['\n', '\r']).unwrap_or(self.rest.len()));
            } else if let Some(comment) = self.rest.strip_prefix("/*") {
                let end = comment
                    .find("*/")
                    .ok_or_else(|| error!(Invalid, "a /* comment is never closed"))?;
                self.advance(end + 4);
            } else {
                return Ok(self.rest.chars().next());
            }
        }
    }

    /// Consumes `expected` if it is the next character after whitespace and comments. Returns
    /// whether the character was consumed.
    fn eat(&mut self, expected: char) -> Result<bool> {
        let rest = self.rest;
        let line = self.line;
        let is_next = self.peek()? == Some(expected);
        if is_next {
            self.advance(1);
        } else if expected != ']' {
            // Undo the skipped whitespace, so that an error is reported on the line of the previous
            // token. `]` is the exception: `items` needs the whitespace skipped in order to detect
            // the end of the file.
            self.rest = rest;
            self.line = line;
        }
        Ok(is_next)
    }

    /// Consumes and returns the next `bytes` bytes, and updates the line number.
    fn advance(&mut self, bytes: usize) -> &'a str {
        let (taken, rest) = self.rest.split_at(bytes);
        self.line += taken
            .bytes()
            .filter(|byte| *byte == b'\n')
            .map(|_| 1)
            .sum::<u32>();
        self.rest = rest;
        taken
    }

    /// Describes the next character for an error message.
    fn describe_next(&self) -> String {
        match self.rest.chars().next() {
            None => "the end of the file".into(),
            Some(quote @ ('\'' | '“' | '”' | '‘' | '’')) => {
                format!("{quote}; use straight double quotes")
            }
            Some(other) => format!("{other:?}"),
        }
    }
}

/// Adds `block` to the `earlier` value of the same key. Repeated blocks form a list.
fn add_block(earlier: &mut Document, block: Document) {
    match &mut earlier.value {
        Value::List(blocks) => blocks.push(block),
        value => {
            let first = Document {
                line: earlier.line,
                value: std::mem::replace(value, Value::Null),
            };
            *value = Value::List(vec![first, block]);
        }
    }
}
