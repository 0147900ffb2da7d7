//! `meshpact intention`: allows and denies traffic between services, and lists and tests
//! intentions.

use std::path::PathBuf;

use clap::Subcommand;
use meshpact::{Error, ErrorKind, Result, model::ConfigKind};
use serde_json::Value;

use crate::{
    client::ClientFlags,
    entry_json::{fetch_entries, items, namespaced_name, short_name},
    input::read_files,
    output::{self, Format},
    service_name::ServicePair,
};

#[derive(Subcommand)]
pub enum Command {
    /// Allow one service to call another. Either name may be *
    Allow(ServicePair),
    /// Forbid one service to call another, and close its open connections to that service
    Deny(ServicePair),
    /// Remove the intention with exactly this source and destination
    Remove(ServicePair),
    /// List the intentions. Each destination's intentions are in order of precedence
    List(Format),
    /// Run the test cases in a file without a server, and fail if any decision is not as expected
    Test { file: PathBuf },
}

pub async fn run(command: Command, client: &ClientFlags) -> Result<()> {
    match command {
        Command::Allow(ServicePair {
            source,
            destination,
        }) => {
            let intentions = client.connect().await?.intentions();
            intentions
                .allow(source.clone(), destination.clone())
                .await?;
            output::line(format_args!(
                "allowed {} => {}",
                source.text, destination.text
            ))
        }
        Command::Deny(ServicePair {
            source,
            destination,
        }) => {
            let intentions = client.connect().await?.intentions();
            intentions.deny(source.clone(), destination.clone()).await?;
            output::line(format_args!(
                "denied {} => {}",
                source.text, destination.text
            ))
        }
        Command::Remove(pair) => {
            let intentions = client.connect().await?.intentions();
            let existed = intentions.remove(pair.source, pair.destination).await?;
            if !existed {
                return Err(Error::new(
                    ErrorKind::NotFound,
                    "there is no such intention",
                ));
            }
            output::line("removed")
        }
        Command::List(format) => list(format, client).await,
        Command::Test { file } => run_test_cases(file),
    }
}

/// Prints one row for each source of each `service-intentions` entry.
async fn list(format: Format, client: &ClientFlags) -> Result<()> {
    let entries = fetch_entries(&client.connect().await?, ConfigKind::ServiceIntentions).await?;
    if format.json {
        return output::json(&entries);
    }
    let mut rows = Vec::new();
    for entry in items(&entries) {
        for source in items(&entry["Sources"]) {
            // A source without an action has L7 permissions, which decide each request separately.
            let action = source["Action"].as_str().unwrap_or("by request");
            rows.push([source_name(source, entry), short_name(entry), action.into()]);
        }
    }
    output::listing(
        ["SOURCE", "DESTINATION", "ACTION"],
        rows,
        "No intentions, or none that this token may read. \
         Add one with `meshpact intention allow SOURCE DESTINATION`.",
    )
}

/// Formats a source of `entry` in the form that the other subcommands accept.
///
/// A local source that has no namespace is in the entry's namespace, unless that namespace is `*`.
fn source_name(source: &Value, entry: &Value) -> String {
    let fallback_namespace = entry["Namespace"]
        .as_str()
        .filter(|namespace| *namespace != "*")
        .unwrap_or("default");
    if let Some(peer) = source["Peer"].as_str() {
        format!("{}@{peer}", short_name(source))
    } else if let Some(group) = source["SamenessGroup"].as_str() {
        format!("{} in sameness group {group}", short_name(source))
    } else if let Some(partition) = source["Partition"].as_str() {
        format!(
            "{partition}/{}",
            namespaced_name(source, fallback_namespace)
        )
    } else if fallback_namespace == "default" {
        short_name(source)
    } else {
        namespaced_name(source, fallback_namespace)
    }
}

fn run_test_cases(file: PathBuf) -> Result<()> {
    let cases = read_files(&[file])?.intention_cases()?;
    let mut failed = 0;
    for case in &cases {
        match case.run() {
            Ok(()) => output::line(format_args!("ok {}", case.name()))?,
            Err(reason) => {
                failed += 1;
                output::line(format_args!("FAIL {}: {reason}", case.name()))?;
            }
        }
    }
    if failed > 0 {
        return Err(Error::new(
            ErrorKind::Conflict,
            format_args!("{failed} of {} cases failed", cases.len()),
        ));
    }
    Ok(())
}
