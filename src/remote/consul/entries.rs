//! Reads config entries that may use features which meshpact lacks.
//!
//! A read reports one faulty field at a time. The field is *omitted* if the entry is safe without it,
//! and the entry is read again. Otherwise the entry becomes a placeholder, and only the calls that
//! depend on it fail.

use crate::{
    model::{
        ConfigEntry, ConfigKind, Datacenter,
        config::Omissions,
        document::{Document, UnknownKeys},
    },
    runtime::{
        error::{Error, Result},
        log,
    },
};

/// Reads an entry of `kind`, held in the local `datacenter`. Fails only if the entry has no valid key.
pub(in crate::remote) fn read(
    kind: ConfigKind,
    mut document: Document,
    datacenter: &Datacenter,
) -> Result<ConfigEntry> {
    let mut omissions = Omissions {
        fields: Vec::new(),
        access_check: access_check(&document),
    };
    let entry = loop {
        let error = match ConfigEntry::read(&document, UnknownKeys::Ignore) {
            Ok(entry) => break entry,
            Err(error) => error,
        };
        let field = error.field().unwrap_or_default();
        let is_local = field.ends_with(".Datacenter")
            && document.find_mut(field).and_then(|it| it.as_str()) == Some(datacenter.as_str());
        // The entry means the same here without it, but not in the other datacenters that share it.
        if is_local && document.remove(field) {
            omissions.fields.push(error.to_string());
            continue;
        }
        if !omit(kind, &mut document, field) {
            break placeholder(document, &error)?;
        }
        omissions.fields.push(error.to_string());
    };
    for omitted in &omissions.fields {
        log::limited!(warn, "using {} without a part: {omitted}", entry.key());
    }
    Ok(entry.with_omissions(omissions))
}

/// Like [`read`], but logs and skips an entry that has no valid key. No service that meshpact can name
/// depends on such an entry.
pub(in crate::remote) fn read_or_skip(
    kind: ConfigKind,
    document: Document,
    datacenter: &Datacenter,
) -> Option<ConfigEntry> {
    read(kind, document, datacenter)
        .inspect_err(|error| log::limited!(warn, %error, "skipping a {kind} entry"))
        .ok()
}

/// Changes `document` so that it does without the faulty `field`. Returns `false` if that is not safe.
fn omit(kind: ConfigKind, document: &mut Document, field: &str) -> bool {
    let top_level = field.split(['.', '[']).next().unwrap_or_default();
    match (kind, top_level) {
        (_, "" | "Kind" | "Name" | "Namespace" | "Partition") => false,
        (_, "Meta") | (ConfigKind::ServiceDefaults, "RateLimits") => document.remove(top_level),
        (ConfigKind::ServiceDefaults | ConfigKind::ProxyDefaults | ConfigKind::Mesh, _) => {
            // Consul treats a protocol that it does not know as TCP.
            if field.to_ascii_lowercase().ends_with("protocol") {
                return document.replace_text(field, "tcp");
            }
            document.remove(field)
        }
        // Each of these exports less, or has fewer members.
        (ConfigKind::ExportedServices | ConfigKind::SamenessGroup, _) => {
            innermost_item(field).is_some_and(|item| document.remove(item))
        }
        // The service's own healthy instances still get its calls.
        (ConfigKind::ServiceResolver, "Failover") => {
            document.remove(innermost_item(field).unwrap_or_else(|| map_entry(field)))
        }
        (ConfigKind::ServiceResolver, "Subsets") => document.remove(map_entry(field)),
        (ConfigKind::ServiceResolver, "LoadBalancer" | "PrioritizeByLocality") => {
            document.remove(top_level)
        }
        (ConfigKind::ServiceIntentions, "Sources") => omit_from_intention(document, field),
        (ConfigKind::ServiceIntentions, "JWT") => {
            let count = document.get("Sources").map_or(0, |it| it.items().len());
            for index in 0..count {
                deny(document, &format!("Sources[{index}]"));
            }
            document.remove(top_level)
        }
        // Without a route, a split or a redirect, calls would go to the wrong place.
        _ => false,
    }
}

/// Turns an intention that cannot be enforced as written into a deny. An intention whose source cannot
/// be named matches no caller, and is removed.
fn omit_from_intention(document: &mut Document, field: &str) -> bool {
    let (source, rest) = field.split_once('.').unwrap_or((field, ""));
    if rest == "Description" || rest.starts_with("Legacy") {
        return document.remove(map_entry(field));
    }
    deny(document, source) || document.remove(source)
}

/// Makes the intention at the path `source` a plain deny, and returns whether that changed it.
fn deny(document: &mut Document, source: &str) -> bool {
    let had_permissions = document.remove(&format!("{source}.Permissions"));
    document.replace_text(&format!("{source}.Action"), "deny") || had_permissions
}

/// Returns the path of the innermost list item that contains `field`.
fn innermost_item(field: &str) -> Option<&str> {
    field.get(..=field.rfind(']')?)
}

/// Returns the first two segments of `field`, such as `Subsets.v1` of `Subsets.v1.Filter`.
fn map_entry(field: &str) -> &str {
    let end = field.match_indices('.').nth(1);
    end.map_or(field, |(end, _)| &field[..end])
}

fn placeholder(mut document: Document, error: &Error) -> Result<ConfigEntry> {
    document.remove("Meta");
    ConfigEntry::unsupported(&document, error.to_string())
}

/// Returns the name of an Envoy extension with which the entry's services may reject callers: external
/// authorization, or a script on the inbound side. Envoy runs a script whether or not it is `Required`.
fn access_check(document: &Document) -> Option<String> {
    let checks_callers = |extension: &Document| {
        let name = extension.get("Name")?.as_str()?;
        let argument = |key| extension.get("Arguments")?.get(key)?.as_str();
        let may_reject = match name {
            "builtin/ext-authz" => true,
            "builtin/lua" => argument("Listener") != Some("outbound"),
            "builtin/wasm" => argument("ListenerType") != Some("outbound"),
            _ => false,
        };
        may_reject.then(|| name.to_owned())
    };
    let extensions = document.get("EnvoyExtensions")?.items();
    extensions.iter().find_map(checks_callers)
}
