//! `meshpact intention`: allows and denies traffic between services, and lists and tests
//! intentions.

use std::path::PathBuf;

use clap::Subcommand;
use meshpact::{
    Error, ErrorKind, Remote, Result,
    model::{
        ConfigKind,
        policy::{Intention, ServiceIntentions},
    },
};

use crate::{
    client::ClientFlags,
    entry_listing::{print_json, short_name, views},
    input::read_files,
    output::{self, Format},
    service_name::{QualifiedName, ServicePair},
    typos,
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
        Command::Allow(pair) => {
            let intentions = connect_for(&pair, client).await?.intentions();
            let done = format!("allowed {} => {}", pair.source.text, pair.destination.text);
            intentions.allow(pair.source, pair.destination).await?;
            output::line(done)
        }
        Command::Deny(pair) => {
            let intentions = connect_for(&pair, client).await?.intentions();
            let done = format!("denied {} => {}", pair.source.text, pair.destination.text);
            intentions.deny(pair.source, pair.destination).await?;
            output::line(done)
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

/// Connects to the server, and points out a name in `pair` that is probably mistyped.
async fn connect_for(pair: &ServicePair, client: &ClientFlags) -> Result<Remote> {
    let remote = client.connect().await?;
    let names = [&pair.source, &pair.destination].map(QualifiedName::local_name);
    typos::check_services(&remote, names.into_iter().flatten()).await;
    Ok(remote)
}

/// Prints one row for each source of each `service-intentions` entry.
async fn list(format: Format, client: &ClientFlags) -> Result<()> {
    let config = client.connect().await?.config();
    let entries = config.list(ConfigKind::ServiceIntentions).await?.get();
    if format.json {
        return print_json(&entries);
    }
    let mut rows = Vec::new();
    for entry in views::<ServiceIntentions>(&entries) {
        let destination = short_name(entry.get_namespace(), entry.get_name());
        for intention in entry.get_intentions() {
            // An intention without an action has L7 permissions, which decide each request.
            let action = intention
                .get_action()
                .map_or("by request".into(), |action| action.to_string());
            rows.push([source_name(&intention, &entry), destination.clone(), action]);
        }
    }
    output::listing(
        ["SOURCE", "DESTINATION", "ACTION"],
        rows,
        "No intentions, or none that this token may read. \
         Add one with `meshpact intention allow SOURCE DESTINATION`.",
    )
}

/// Formats the source of an intention of `entry` in the form that the other subcommands accept.
fn source_name(intention: &Intention, entry: &ServiceIntentions) -> String {
    let namespace = intention.get_namespace();
    let name = intention.get_name();
    if let Some(peer) = intention.get_peer() {
        format!("{}@{peer}", short_name(namespace, name))
    } else if let Some(group) = intention.get_sameness_group() {
        format!("{} in sameness group {group}", short_name(namespace, name))
    } else if let Some(partition) = intention.get_partition() {
        format!("{partition}/{namespace}/{name}")
    } else if matches!(entry.get_namespace(), "default" | "*") {
        short_name(namespace, name)
    } else {
        // The destination is not in `default`, so a bare source name could be read as being in
        // either `default` or the destination's namespace.
        format!("{namespace}/{name}")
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
