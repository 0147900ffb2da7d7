//! Points out the names that are probably mistyped.
//!
//! Policy may be written before its services exist, and a partition exists as soon as something is
//! in it. So an unknown name is never an error.

use std::collections::BTreeSet;

use meshpact::{
    Remote, Result,
    model::{ConfigEntry, ConfigKind},
};
use serde_json::json;

/// Returns "; did you mean …?" if one of the `candidates` is close to `name`.
pub fn did_you_mean<'a>(name: &str, candidates: impl Iterator<Item = &'a str>) -> Option<String> {
    let name: String = name.to_lowercase().chars().take(64).collect();
    let distance = |other: &str| strsim::damerau_levenshtein(&name, &other.to_lowercase());
    let (distance, closest) = candidates.map(|other| (distance(other), other)).min()?;
    (distance <= 1 + name.len() / 8).then(|| format!("; did you mean {closest}?"))
}

/// Warns if nothing can be seen in `partition`, which is the partition of `remote`.
pub async fn check_partition(remote: &Remote, partition: &str) {
    let check = async {
        let Some(known) = remote.parts().config.partitions().await? else {
            return Ok(());
        };
        let known = known.get();
        let known = || known.iter().map(|it| it.as_str()).chain(["default"]);
        let is_in_use = known().any(|name| name.eq_ignore_ascii_case(partition))
            || !remote.catalog().services().await?.get().is_empty()
            || !remote.peerings().list().await?.get().is_empty();
        if !is_in_use {
            let hint = did_you_mean(partition, known()).unwrap_or_default();
            tracing::warn!(
                "the partition {partition} has no services, config entries or peerings{hint}"
            );
        }
        Result::<()>::Ok(())
    };
    // The token may lack the permission to look, which says nothing about the name.
    _ = check.await;
}

/// Warns about each of `names` that is not registered, but is close to a name that is.
pub async fn check_services(remote: &Remote, names: impl IntoIterator<Item = impl AsRef<str>>) {
    let Ok(registered) = remote.catalog().services().await else {
        return;
    };
    let registered = registered.get();
    let registered: BTreeSet<_> = registered.iter().map(|key| key.name.as_str()).collect();
    for name in names {
        let name = name.as_ref();
        if name != "*"
            && !registered.contains(name)
            && let Some(hint) = did_you_mean(name, registered.iter().copied())
        {
            tracing::warn!("no service called {name} is registered{hint}");
        }
    }
}

/// Like [`check_services`], for the services of this partition that `entries` are about, let in or
/// export. A resolver's or a router's own name often has no instances, and so does not count.
pub async fn check_entries(remote: &Remote, entries: &[ConfigEntry]) {
    let mut names = BTreeSet::new();
    for entry in entries {
        if entry.key().kind() == ConfigKind::ServiceIntentions {
            names.insert(entry.key().name().to_owned());
        }
        let entry = json!(entry);
        let lists = ["Sources", "Services"].map(|list| entry[list].as_array());
        for item in lists.into_iter().flatten().flatten() {
            let elsewhere = ["Peer", "Partition", "SamenessGroup"];
            if elsewhere.iter().all(|field| item[field].is_null()) {
                names.extend(item["Name"].as_str().map(String::from));
            }
        }
    }
    if !names.is_empty() {
        check_services(remote, names).await;
    }
}
