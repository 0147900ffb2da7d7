//! A tolerant parser of HTTP/1.1 messages, which shares no code with the proxy's own.

use tokio::io::{AsyncBufReadExt, AsyncReadExt};

use crate::harness::Connection;

/// A field's name as it was spelt, and its value.
type Field = (String, String);

/// A request or response. In its text, each byte is one character.
#[derive(Clone, Debug, Default)]
pub struct Message {
    pub start_line: String,
    /// The headers by their lower-case names. Headers of one name keep their order.
    headers: Vec<Field>,
    body: Vec<u8>,
    /// The trailers, with their names in lower case.
    pub trailers: Vec<Field>,
}

impl Message {
    pub fn value(&self, name: &str) -> Option<&str> {
        let mut headers = self.headers.iter();
        let (_, value) = headers.find(|(other, _)| other.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    /// Returns a copy without the headers whose lower-case names are `names`.
    pub fn without(&self, names: &[&str]) -> Self {
        let mut copy = self.clone();
        copy.headers
            .retain(|(name, _)| !names.contains(&name.to_lowercase().as_str()));
        copy
    }

    /// Merges the headers called `name` into one.
    pub fn join_values(&mut self, name: &str, separator: &str) {
        self.headers
            .dedup_by(|(next_name, next_value), (kept_name, kept_value)| {
                let is_repeat =
                    next_name.eq_ignore_ascii_case(name) && kept_name.eq_ignore_ascii_case(name);
                if is_repeat {
                    *kept_value = format!("{kept_value}{separator}{next_value}")
                        .trim_end()
                        .into();
                }
                is_repeat
            });
    }

    /// Keeps only one `Content-Length`, and removes its leading zeros.
    pub fn tidy_length(&mut self) {
        let is_length = |(name, _): &Field| name.eq_ignore_ascii_case("content-length");
        self.headers
            .dedup_by(|next, kept| is_length(next) && is_length(kept));
        for (_, value) in self.headers.iter_mut().filter(|field| is_length(field)) {
            *value = value.parse::<u64>().unwrap().to_string();
        }
    }

    pub fn first_difference(&self, other: &Self) -> Option<String> {
        let count = self.headers.len().max(other.headers.len());
        let mut headers =
            (0..count).map(|index| (self.headers.get(index), other.headers.get(index)));
        if self.start_line != other.start_line {
            Some(format!(
                "{:?} became {:?}",
                self.start_line, other.start_line
            ))
        } else if let Some((header, other_header)) = headers.find(|(own, other)| own != other) {
            Some(format!("the header {header:?} became {other_header:?}"))
        } else if self.body != other.body {
            Some(format!(
                "a body of {} bytes became another of {}",
                self.body.len(),
                other.body.len()
            ))
        } else {
            (self.trailers != other.trailers).then(|| {
                format!(
                    "the trailers {:?} became {:?}",
                    self.trailers, other.trailers
                )
            })
        }
    }
}

pub async fn read_request(connection: &mut Connection) -> Option<Message> {
    let mut request = read_head(connection).await?;
    read_body(connection, &mut request, false).await?;
    Some(request)
}

/// Reads the final response, and skips any interim ones.
pub async fn read_response(connection: &mut Connection, is_for_head: bool) -> Option<Message> {
    loop {
        let mut response = read_head(connection).await?;
        let status: u16 = response.start_line.split(' ').nth(1)?.parse().ok()?;
        if status < 200 {
            continue;
        }
        if !is_for_head && status != 204 && status != 304 {
            read_body(connection, &mut response, true).await?;
        }
        return Some(response);
    }
}

async fn read_line(connection: &mut Connection) -> Option<String> {
    let mut line = Vec::new();
    connection.read_until(b'\n', &mut line).await.ok()?;
    let line = line.strip_suffix(b"\n")?;
    let line = line.strip_suffix(b"\r").unwrap_or(line);
    Some(line.iter().copied().map(char::from).collect())
}

async fn read_head(connection: &mut Connection) -> Option<Message> {
    let mut start_line = String::new();
    while start_line.is_empty() {
        start_line = read_line(connection).await?;
    }
    Some(Message {
        start_line,
        headers: read_fields(connection).await?,
        ..Message::default()
    })
}

async fn read_fields(connection: &mut Connection) -> Option<Vec<Field>> {
    let trim = |text: &str| text.trim_matches([' ', '\t']).to_owned();
    let mut fields: Vec<Field> = Vec::new();
    loop {
        let line = read_line(connection).await?;
        if line.is_empty() {
            fields.sort_by_key(|(name, _)| name.to_lowercase());
            return Some(fields);
        }
        if line.starts_with([' ', '\t']) {
            let (_, value) = fields.last_mut()?;
            *value = format!("{value} {}", trim(&line));
        } else {
            let (name, value) = line.split_once(':')?;
            fields.push((trim(name), trim(value)));
        }
    }
}

/// Reads the body of `message`. Without any framing, a response lasts until the connection closes.
async fn read_body(
    connection: &mut Connection,
    message: &mut Message,
    is_response: bool,
) -> Option<()> {
    if message.value("transfer-encoding").is_some() {
        loop {
            let line = read_line(connection).await?;
            let size = usize::from_str_radix(line.split(';').next()?.trim(), 16).ok()?;
            if size == 0 {
                break;
            }
            read_more(connection, &mut message.body, size).await?;
            read_line(connection).await?;
        }
        let trailers = read_fields(connection).await?.into_iter();
        message.trailers = trailers
            .map(|(name, value)| (name.to_lowercase(), value))
            .collect();
    } else if let Some(length) = message.value("content-length") {
        let length = length.parse().ok()?;
        read_more(connection, &mut message.body, length).await?;
    } else if is_response {
        connection.read_to_end(&mut message.body).await.ok()?;
    }
    Some(())
}

async fn read_more(connection: &mut Connection, body: &mut Vec<u8>, count: usize) -> Option<()> {
    let start = body.len();
    body.resize(start + count, 0);
    connection
        .read_exact(&mut body[start..])
        .await
        .ok()
        .map(drop)
}
