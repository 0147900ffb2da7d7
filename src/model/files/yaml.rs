//! A recursive-descent parser for the YAML in which Kubernetes resources are written.
//!
//! It reads block and flow collections, and every style of scalar. Whatever else YAML has, such as anchors
//! and tags, is refused by name rather than guessed at. As in `kubectl`, `yes` and `on` are booleans.

use std::collections::HashSet;

use crate::{
    model::document::{Document, Value},
    runtime::error::{Error, Quoted, Result, ensure, error},
};

/// The deepest nesting that is accepted. The limit keeps the recursion from overflowing the stack.
const MAX_DEPTH: usize = 32;

/// The text of one document of a file.
pub(super) struct Section<'a> {
    pub(super) text: &'a str,
    first_line: u32,
}

/// Splits `text`, whose lines end in `\n`, at the markers `---` and `...`.
pub(super) fn sections(text: &str) -> Vec<Section<'_>> {
    let mut sections = Vec::new();
    let mut start = 0;
    let mut first_line = 1;
    let mut offset = 0;
    for (line, number) in text.split_inclusive('\n').zip(1..) {
        if starts_with_token(line, "---") || starts_with_token(line, "...") {
            let text = &text[start..offset];
            sections.push(Section { text, first_line });
            start = offset + "---".len();
            first_line = number;
        }
        offset += line.len();
    }
    let text = &text[start..];
    sections.push(Section { text, first_line });
    sections
}

impl Section<'_> {
    /// Parses the document. On failure, returns both the line number and the error.
    pub(super) fn parse(&self) -> Result<Document, (u32, Error)> {
        let mut parser = Parser {
            rest: self.text,
            line: self.first_line,
            column: 0,
            depth: 0,
        };
        parser.document().map_err(|error| (parser.line, error))
    }
}

struct Parser<'a> {
    /// The input that has not been consumed yet.
    rest: &'a str,
    line: u32,
    /// How many bytes of the current line have been consumed.
    column: usize,
    depth: usize,
}

/// Each method with a parameter `indent` reads only the lines that are indented by at least that much.
impl<'a> Parser<'a> {
    fn document(&mut self) -> Result<Document> {
        let document = self.block(0)?;
        ensure!(
            !self.skip_to_token()?,
            Invalid,
            "this line is not indented like the ones before it"
        );
        Ok(document)
    }

    /// Reads a value that may be a block mapping or a block sequence.
    fn block(&mut self, indent: usize) -> Result<Document> {
        let line = self.line;
        if !self.skip_to_token()? || self.column < indent {
            return Ok(Document {
                line,
                value: Value::Null,
            });
        }
        if starts_with_token(self.rest, "-") {
            self.nested(Self::sequence)
        } else if self.is_at_key() {
            self.nested(Self::mapping)
        } else {
            self.inline(indent)
        }
    }

    fn nested(&mut self, read: fn(&mut Self) -> Result<Value>) -> Result<Document> {
        ensure!(
            self.depth < MAX_DEPTH,
            TooLarge,
            "is nested more than {MAX_DEPTH} levels deep"
        );
        let line = self.line;
        self.depth += 1;
        let value = read(self)?;
        self.depth -= 1;
        Ok(Document { line, value })
    }

    fn sequence(&mut self) -> Result<Value> {
        let indent = self.column;
        let mut items = Vec::new();
        while self.is_at_entry(indent)? && starts_with_token(self.rest, "-") {
            self.advance(1);
            items.push(self.block(indent + 1)?);
        }
        Ok(Value::List(items))
    }

    fn mapping(&mut self) -> Result<Value> {
        let indent = self.column;
        let mut entries = Entries::default();
        while self.is_at_entry(indent)? {
            ensure!(
                self.is_at_key(),
                Invalid,
                "expected a key, a colon and a space"
            );
            let key = entries.new_key(self.key()?)?;
            let line = self.line;
            let has_more = self.skip_to_token()?;
            let value = if has_more && self.line == line {
                self.inline(indent + 1)?
            } else if starts_with_token(self.rest, "-") {
                // A sequence may start in the column of its key.
                self.block(indent)?
            } else {
                self.block(indent + 1)?
            };
            entries.entries.push((key, Document { line, ..value }));
        }
        Ok(Value::Map(entries.entries))
    }

    /// Returns whether the block collection whose entries start in the column `indent` goes on.
    fn is_at_entry(&mut self, indent: usize) -> Result<bool> {
        let has_more = self.skip_to_token()?;
        ensure!(
            !has_more || self.column <= indent,
            Invalid,
            "this line is not indented like the ones before it"
        );
        Ok(has_more && self.column == indent)
    }

    fn is_at_key(&self) -> bool {
        let mut ahead = Self { ..*self };
        !self.rest.starts_with(['[', '{']) && ahead.key().is_ok() && ahead.line == self.line
    }

    /// Reads a key and its colon.
    fn key(&mut self) -> Result<String> {
        let key = match self.quoted()? {
            Some(key) => key,
            None => self.plain_line(false).into(),
        };
        self.advance(self.rest.len() - self.rest.trim_start_matches(' ').len());
        ensure!(
            starts_with_token(self.rest, ":"),
            Invalid,
            "expected a colon and a space"
        );
        self.advance(1);
        Ok(key)
    }

    /// Reads a scalar or a flow collection, which must be the last thing on its line.
    fn inline(&mut self, indent: usize) -> Result<Document> {
        let line = self.line;
        let value = match self.rest.chars().next() {
            Some('|' | '>') => Value::Text(self.block_scalar(indent)?),
            Some('[' | '{' | '"' | '\'') => self.flow()?.value,
            _ => resolve(&self.plain(indent)?),
        };
        let remainder = self.current_line().trim_start_matches([' ', '\t']);
        ensure!(
            remainder.is_empty() || remainder.starts_with('#'),
            Invalid,
            "unexpected {}; check the indentation, or put the value in quotes",
            Quoted(remainder)
        );
        Ok(Document { line, value })
    }

    fn flow(&mut self) -> Result<Document> {
        self.skip_to_token()?;
        let line = self.line;
        let value = match self.rest.chars().next() {
            Some('[') => return self.nested(Self::flow_sequence),
            Some('{') => return self.nested(Self::flow_mapping),
            _ => match self.quoted()? {
                Some(text) => Value::Text(text),
                None => resolve(check_plain(self.plain_line(true))?),
            },
        };
        Ok(Document { line, value })
    }

    fn flow_sequence(&mut self) -> Result<Value> {
        let mut items = Vec::new();
        self.flow_items("]", |parser| parser.flow().map(|item| items.push(item)))?;
        Ok(Value::List(items))
    }

    fn flow_mapping(&mut self) -> Result<Value> {
        let mut entries = Entries::default();
        self.flow_items("}", |parser| {
            let key = match parser.quoted()? {
                Some(key) => key,
                None => parser.plain_line(true).into(),
            };
            let key = entries.new_key(key)?;
            ensure!(parser.take(":")?, Invalid, "expected a colon and a space");
            parser
                .flow()
                .map(|value| entries.entries.push((key, value)))
        })?;
        Ok(Value::Map(entries.entries))
    }

    /// Reads from an opening bracket to `close`, and calls `read_item` for each item in between.
    fn flow_items(
        &mut self,
        close: &str,
        mut read_item: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        self.advance(1);
        while !self.take(close)? {
            read_item(self)?;
            ensure!(
                self.take(",")? || self.rest.starts_with(close),
                Invalid,
                "expected a comma or {close}"
            );
        }
        Ok(())
    }

    /// Reads an unquoted scalar, which may go on over several lines.
    fn plain(&mut self, indent: usize) -> Result<String> {
        let mut text = String::from(check_plain(self.plain_line(false))?);
        loop {
            let gap = &self.rest[..self.rest.len() - self.rest.trim_ascii_start().len()];
            let mut ahead = Self { ..*self };
            ahead.advance(gap.len());
            let goes_on = ahead.line > self.line && ahead.column >= indent;
            let more = ahead.plain_line(false);
            if !goes_on || more.is_empty() {
                return Ok(text);
            }
            text.extend([fold(gap).as_str(), more]);
            *self = ahead;
        }
    }

    /// Reads the part of an unquoted scalar that is on the current line.
    fn plain_line(&mut self, is_in_flow: bool) -> &'a str {
        let rest = self.rest;
        let is_end = |&(position, character): &(usize, char)| match character {
            '\n' => true,
            ':' => starts_with_token(&rest[position..], ":"),
            '#' => position == 0 || rest[..position].ends_with([' ', '\t']),
            ',' | '[' | ']' | '{' | '}' => is_in_flow,
            _ => false,
        };
        let end = rest
            .char_indices()
            .find(is_end)
            .map_or(rest.len(), |(end, _)| end);
        let text = rest[..end].trim_ascii_end();
        self.advance(text.len());
        text
    }

    /// Reads a scalar in single or double quotes, if one starts here.
    fn quoted(&mut self) -> Result<Option<String>> {
        let Some(quote) = self
            .rest
            .chars()
            .next()
            .filter(|it| matches!(it, '"' | '\''))
        else {
            return Ok(None);
        };
        let mut rest = &self.rest[1..];
        let mut text = String::new();
        loop {
            let special = rest.find(|it| it == quote || it == '\n' || (it == '\\' && quote == '"'));
            let (literal, tail) =
                rest.split_at(special.ok_or_else(|| error!(Invalid, "a quote is never closed"))?);
            if tail.starts_with('\n') {
                rest = tail.trim_ascii_start();
                text.extend([
                    literal.trim_ascii_end(),
                    &fold(&tail[..tail.len() - rest.len()]),
                ]);
                continue;
            }
            text.push_str(literal);
            if let Some(escaped) = tail.strip_prefix('\\') {
                rest = unescape(escaped, &mut text)?;
            } else if let Some(after) = tail.strip_prefix("''") {
                text.push('\'');
                rest = after;
            } else {
                self.advance(self.rest.len() - tail.len() + 1);
                return Ok(Some(text));
            }
        }
    }

    /// Reads a scalar that starts with `|` or `>`.
    fn block_scalar(&mut self, indent: usize) -> Result<String> {
        let header = self.plain_line(false);
        ensure!(
            ["|", "|-", ">", ">-"].contains(&header),
            Unsupported,
            "a block of text must start with |, |-, > or >-"
        );
        self.advance(self.current_line().len());
        let indentation = |line: &str| line.len() - line.trim_start_matches(' ').len();
        let lines = || self.rest.split('\n').skip(1);
        let first = lines().find(|line| !line.trim().is_empty());
        let margin = first.map_or(0, indentation).max(indent);
        let lines =
            lines().take_while(|line| line.trim().is_empty() || indentation(line) >= margin);
        let mut text = String::new();
        let mut length = 0;
        let mut breaks = 0;
        let mut can_fold = false;
        for line in lines {
            length += 1 + line.len();
            if line.trim().is_empty() {
                breaks += 1;
                continue;
            }
            let content = &line[margin..];
            let is_foldable = header.starts_with('>') && !content.starts_with([' ', '\t']);
            let gap = "\n".repeat(breaks);
            text.push_str(&if can_fold && is_foldable {
                fold(&gap)
            } else {
                gap
            });
            text.push_str(content);
            can_fold = is_foldable;
            breaks = 1;
        }
        self.advance(length);
        if !header.ends_with('-') && !text.is_empty() {
            text.push('\n');
        }
        Ok(text)
    }

    /// Consumes `token` if it comes next.
    fn take(&mut self, token: &str) -> Result<bool> {
        ensure!(self.skip_to_token()?, Invalid, "a bracket is never closed");
        let is_next = self.rest.starts_with(token);
        if is_next {
            self.advance(token.len());
        }
        Ok(is_next)
    }

    /// Skips white space and comments, and returns whether anything follows them.
    fn skip_to_token(&mut self) -> Result<bool> {
        loop {
            let gap = &self.rest[..self.rest.len() - self.rest.trim_ascii_start().len()];
            self.advance(gap.len());
            if self.rest.starts_with('#') {
                self.advance(self.current_line().len());
                continue;
            }
            let has_tab = gap
                .rsplit_once('\n')
                .is_some_and(|(_, it)| it.contains('\t'));
            ensure!(
                !has_tab || self.rest.is_empty(),
                Invalid,
                "YAML is indented with spaces, not tabs"
            );
            return Ok(!self.rest.is_empty());
        }
    }

    fn current_line(&self) -> &'a str {
        self.rest.split('\n').next().unwrap_or_default()
    }

    fn advance(&mut self, length: usize) {
        let (consumed, rest) = self.rest.split_at(length);
        self.line += consumed.matches('\n').count() as u32;
        self.column = match consumed.rsplit_once('\n') {
            Some((_, last_line)) => last_line.len(),
            None => self.column + length,
        };
        self.rest = rest;
    }
}

/// The entries of a mapping that have been read so far.
#[derive(Default)]
struct Entries {
    entries: Vec<(String, Document)>,
    keys: HashSet<String>,
}

impl Entries {
    fn new_key(&mut self, key: String) -> Result<String> {
        ensure!(
            key != "<<",
            Unsupported,
            "merge keys are not supported; write the fields out"
        );
        ensure!(
            self.keys.insert(key.clone()),
            Invalid,
            "the key {} is given twice",
            Quoted(&key)
        );
        Ok(key)
    }
}

/// Returns whether `text` starts with `token`, followed by white space or by nothing.
fn starts_with_token(text: &str, token: &str) -> bool {
    let rest = text.strip_prefix(token);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with([' ', '\t', '\n']))
}

/// Returns what the white space between two lines of a scalar stands for.
fn fold(gap: &str) -> String {
    match gap.matches('\n').count() {
        0 | 1 => " ".into(),
        breaks => "\n".repeat(breaks - 1),
    }
}

/// Fails if the unquoted `text` starts with a character that has a meaning in YAML.
fn check_plain(text: &str) -> Result<&str> {
    let cause = match text.chars().next() {
        None => "expected a value",
        Some('*') if text == "*" => "a wildcard must be in quotes, as '*'",
        Some('&' | '*') => "anchors and aliases are not supported; write the value out",
        Some('!') => "tags are not supported",
        Some('%' | '@' | '`' | ',' | ']' | '}' | '|' | '>') => "this value must be in quotes",
        _ if starts_with_token(text, "-") => "a list must start on a line of its own",
        _ if starts_with_token(text, "?") => "complex keys are not supported",
        _ => return Ok(text),
    };
    Err(error!(Invalid, "{cause}"))
}

/// Gives an unquoted scalar its type. A number that JSON would not accept, such as `010`, stays text.
fn resolve(text: &str) -> Value {
    match text {
        "~" | "null" | "Null" | "NULL" => Value::Null,
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Value::Bool(true),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            Value::Bool(false)
        }
        _ => text
            .parse()
            .map_or_else(|_| Value::Text(text.into()), Value::Number),
    }
}

/// Appends the character that the escape at the start of `rest` stands for, and returns what follows it.
fn unescape<'a>(rest: &'a str, text: &mut String) -> Result<&'a str> {
    let unknown = || {
        error!(
            Invalid,
            "unknown escape in double quotes; a backslash stays as it is in single quotes"
        )
    };
    let mut characters = rest.chars();
    let digits = match characters.next().ok_or_else(unknown)? {
        '\n' => return Ok(characters.as_str().trim_start_matches([' ', '\t'])),
        'x' => 2,
        'u' => 4,
        'U' => 8,
        letter => {
            text.push(match letter {
                '"' | '\\' | '/' | ' ' => letter,
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                _ => return Err(unknown()),
            });
            return Ok(characters.as_str());
        }
    };
    let (hex, rest) = characters
        .as_str()
        .split_at_checked(digits)
        .ok_or_else(unknown)?;
    text.push(
        u32::from_str_radix(hex, 16)
            .ok()
            .and_then(char::from_u32)
            .ok_or_else(unknown)?,
    );
    Ok(rest)
}
