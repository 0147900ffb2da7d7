//! `meshpact intention list` and `exports list`: a row for each grant in the config entries.

use meshpact::{Result, model::ConfigKind};
use serde_json::{Value, json};

use crate::{args::Format, client::Client, output};

pub async fn intentions(format: Format, client: &Client) -> Result<()> {
    let entries = entries(ConfigKind::ServiceIntentions, client).await?;
    if format.json {
        return output::json(&entries);
    }
    let rows = items(&entries).flat_map(|entry| {
        let row = move |it| [source(it, entry), name(entry), action(it)];
        items(&entry["Sources"]).map(row)
    });
    let if_empty = "No intentions, or none that this token may read. Add one with `meshpact intention allow SOURCE DESTINATION`.";
    output::listing(
        ["SOURCE", "DESTINATION", "ACTION"],
        rows.collect(),
        if_empty,
    )
}

pub async fn exports(format: Format, client: &Client) -> Result<()> {
    let entries = entries(ConfigKind::ExportedServices, client).await?;
    if format.json {
        return output::json(&entries);
    }
    let consumer = |it: &Value| {
        let kinds = [
            ("Peer", "peer"),
            ("Partition", "partition"),
            ("SamenessGroup", "sameness group"),
        ];
        kinds
            .iter()
            .find_map(|(field, kind)| Some(format!("{kind} {}", it[field].as_str()?)))
    };
    let rows = items(&entries)
        .flat_map(|entry| items(&entry["Services"]))
        .map(|service| {
            [
                name(service),
                output::joined(items(&service["Consumers"]).filter_map(consumer)),
            ]
        });
    let if_empty = "No exports, or none that this token may read. Add one with `meshpact exports add SERVICE --peer NAME`.";
    output::listing(["SERVICE", "TO"], rows.collect(), if_empty)
}

async fn entries(kind: ConfigKind, client: &Client) -> Result<Value> {
    Ok(json!(
        client.connect().await?.config().list(kind).await?.get()
    ))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// As the other commands take it. A source in this cluster is in its entry's namespace, if that is exact.
fn source(source: &Value, entry: &Value) -> String {
    let home = entry["Namespace"]
        .as_str()
        .filter(|namespace| *namespace != "*")
        .unwrap_or("default");
    match ["Peer", "SamenessGroup", "Partition"].map(|field| source[field].as_str()) {
        [Some(peer), ..] => format!("{}@{peer}", name(source)),
        [_, Some(group), _] => format!("{} in sameness group {group}", name(source)),
        [.., Some(partition)] => format!("{partition}/{}", path(source, home)),
        _ if home == "default" => name(source),
        _ => path(source, home),
    }
}

fn action(source: &Value) -> String {
    source["Action"].as_str().unwrap_or("by request").into()
}

fn name(service: &Value) -> String {
    let path = path(service, "default");
    path.strip_prefix("default/").unwrap_or(&path).into()
}

fn path(service: &Value, home: &str) -> String {
    format!(
        "{}/{}",
        service["Namespace"].as_str().unwrap_or(home),
        service["Name"].as_str().unwrap_or_default()
    )
}
