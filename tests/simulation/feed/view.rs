//! Reduces what a client or the server holds to sets of facts, which can be compared.

use std::collections::BTreeSet;

use meshpact::{
    Mesh, Result, Watch,
    model::{ConfigEntry, ConfigKey, ConfigKind, ServiceKey},
};

use super::{STEPS, step::SERVICES};

/// What can be watched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    ServiceNames,
    AllResolvers,
    Instances(&'static str),
    /// This is a single entry of a kind that no client lists.
    Defaults(&'static str),
    Intentions(&'static str),
}

/// One thing that a topic says. A token may read it if the token may read its service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fact {
    pub service: String,
    /// This includes the version, which is the number of the step that wrote the value.
    pub value: String,
}

pub type Facts = BTreeSet<Fact>;

impl Topic {
    pub fn all() -> impl Iterator<Item = Self> {
        let per_service = [Self::Instances, Self::Defaults, Self::Intentions];
        let per_service = per_service.into_iter().flat_map(|it| SERVICES.map(it));
        per_service.chain([Self::ServiceNames, Self::AllResolvers])
    }

    pub async fn watch(self, mesh: &Mesh) -> Result<Watch<Facts>> {
        Ok(match self {
            Self::ServiceNames => mesh
                .catalog()
                .services()
                .await?
                .map(|keys| keys.iter().map(|key| fact(key.name.as_str(), "")).collect()),
            Self::AllResolvers => {
                let entries = mesh.config().list(ConfigKind::ServiceResolver).await?;
                entries.map(|entries| entries.iter().map(entry_fact).collect())
            }
            Self::Instances(name) => mesh.catalog().instances(name).await?.map(|instances| {
                let services = instances.iter().map(|instance| &instance.service);
                services
                    .map(|it| fact(it.name.as_str(), format!("{} {:?}", it.port, it.tags)))
                    .collect()
            }),
            Self::Defaults(name) => {
                let key = ConfigKey::new(ConfigKind::ServiceDefaults, name)?;
                let entry = mesh.config().get(key).await?;
                entry.map(|entry| entry.iter().map(entry_fact).collect())
            }
            Self::Intentions(name) => mesh.intentions().policy(name).await?.map(move |policy| {
                let is_allowed = |caller: &String| {
                    let caller = ServiceKey::new(caller.parse().unwrap());
                    policy.decide(&caller).is_allowed()
                };
                let allowed = (0..=STEPS).map(caller_of_version).filter(is_allowed);
                allowed.map(|caller| fact(name, caller)).collect()
            }),
        })
    }
}

/// Returns the only caller that this version of a service's intentions allows.
pub fn caller_of_version(version: usize) -> String {
    format!("caller-{version}")
}

fn fact(service: &str, value: impl Into<String>) -> Fact {
    Fact {
        service: service.into(),
        value: value.into(),
    }
}

fn entry_fact(entry: &ConfigEntry) -> Fact {
    let meta = serde_json::to_value(entry).unwrap()["Meta"].to_string();
    fact(entry.key().name(), meta)
}
