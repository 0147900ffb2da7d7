//! Talks to the harness in `benches/compare`, with one line of JSON for each message.

use serde_json::Value;

use crate::Outcome;

pub fn send(message: &Value) {
    println!("{message}");
}

/// Returns the next message, or `None` once the harness has closed the standard input.
pub async fn receive() -> Outcome<Option<Value>> {
    let line = tokio::task::spawn_blocking(|| std::io::stdin().lines().next()).await?;
    let message = line.transpose()?.map(|line| serde_json::from_str(&line));
    Ok(message.transpose()?)
}
