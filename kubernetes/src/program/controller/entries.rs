//! Keeps the servers' config entries equal to the custom resources.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::try_join_all, stream};
use meshpact::{
    Error, ErrorKind, Result,
    model::{ConfigEntry, ConfigKey, ConfigKind},
    parts::ConfigChange,
};
use tokio::{sync::watch, time::sleep};

use super::{Controller, OWNER, RESYNC_INTERVAL, status::Condition};
use crate::config::{
    Resources,
    resource::{KINDS, Resource},
    selection::{Selection, merge_exports},
};

const RETRY_DELAY: Duration = Duration::from_secs(2);

type Reports = Vec<(Arc<Resource>, Condition)>;
/// Why each entry that could not be written or deleted is out of step.
type Failures = HashMap<ConfigKey, Error>;

impl Controller {
    /// Never returns. Statuses are written beside the entries, so that many of them cannot delay a deny.
    pub(super) async fn sync_entries(&self, mut resources: Resources) {
        let (sender, mut reports) = watch::channel(Reports::new());
        let write_statuses = async {
            while reports.changed().await.is_ok() {
                let latest = reports.borrow_and_update().clone();
                for (resource, condition) in &latest {
                    self.report(&resource.header, condition).await;
                }
            }
        };
        let write_entries = async {
            let mut failures = Failures::new();
            loop {
                let selection = resources.select();
                let lists =
                    KINDS.map(|(.., kind)| async move { self.remote.config().list(kind).await });
                let lists = try_join_all(lists).await;
                let mut reports = Reports::new();
                let outcome = self
                    .reconcile(&selection, &mut failures, &mut reports)
                    .await;
                if let Err(error) = &outcome {
                    // A resource that was in force before the outage still is.
                    let is_new = |it: &&Arc<Resource>| {
                        it.header.status["conditions"][0]["observedGeneration"]
                            != it.header.generation
                    };
                    let selected = selection.entries.values().chain(&selection.exports);
                    reports = selected
                        .filter(is_new)
                        .map(|it| (it.clone(), error.into()))
                        .collect();
                }
                reports.extend(
                    selection
                        .refused
                        .iter()
                        .map(|(it, error)| (it.clone(), error.into())),
                );
                sender.send_replace(reports);

                // Somebody else may change an entry that the controller owns.
                let lists = lists.unwrap_or_default().into_iter();
                let mut stored_changes =
                    stream::select_all(lists.map(|mut list| {
                        stream::once(async move { _ = list.changed().await }).boxed()
                    }));
                let may_recover = outcome.is_err() || failures.values().any(is_transient);
                tokio::select! {
                    () = resources.changed() => {}
                    Some(()) = stored_changes.next() => {}
                    () = sleep(if may_recover { RETRY_DELAY } else { RESYNC_INTERVAL }) => {}
                }
            }
        };
        tokio::join!(write_entries, write_statuses);
    }

    /// Makes the entries that this cluster owns match `selection`, and adds each resource's outcome to `reports`.
    /// `failures` holds those of the previous call at first, and those of this call afterwards.
    async fn reconcile(
        &self,
        selection: &Selection,
        failures: &mut Failures,
        reports: &mut Reports,
    ) -> Result<()> {
        let exports_key = ConfigKey::new(ConfigKind::ExportedServices, "default")?;
        let stored = self.remote.config().export().await?;
        let mut stored: BTreeMap<_, _> = stored
            .into_iter()
            .map(|it| (it.key().clone(), it))
            .collect();
        let (exporters, mut refused_exports) = self
            .acceptable_exports(selection, stored.get(&exports_key))
            .await?;

        let mut desired = Vec::from_iter(
            selection
                .entries
                .iter()
                .map(|(key, it)| (key, it.last_valid.clone())),
        );
        desired.extend(merge_exports(&exporters)?.map(|entry| (&exports_key, Some(entry))));
        let mut changes = Vec::new();
        let mut foreign = Failures::new();
        for (key, entry) in desired {
            let old = stored.remove(key);
            if old.as_ref().is_some_and(|old| !self.owns(old)) {
                let cause = format_args!(
                    "{key} was not written by this controller; delete it, or this resource"
                );
                foreign.insert(key.clone(), Error::new(ErrorKind::Conflict, cause));
            } else if let Some(entry) = entry {
                // Without a valid version of its resource, the stored entry stays as it is.
                let entry = self.marked(entry)?;
                let index = old.as_ref().map_or(0, ConfigEntry::modify_index);
                if old.map(|old| old.with_indexes(0, 0)) != Some(entry.clone().with_indexes(0, 0)) {
                    changes.push(ConfigChange::put(entry).if_index(index));
                }
            }
        }
        let abandoned = stored.into_values().filter(|entry| self.owns(entry));
        changes.extend(
            abandoned.map(|it| ConfigChange::delete(it.key().clone()).if_index(it.modify_index())),
        );
        // The changes that failed last time probably will again, and must not delay the others.
        changes.sort_by_key(|change| failures.contains_key(&change.key));
        let new_failures = self.apply(changes).await;
        for (key, error) in new_failures
            .iter()
            .filter(|(key, _)| !failures.contains_key(key))
        {
            tracing::warn!(%error, "cannot change {key}");
        }
        *failures = new_failures;

        let selected = selection
            .entries
            .iter()
            .chain(selection.exports.iter().map(|it| (&exports_key, it)));
        for (key, resource) in selected {
            let refusal = refused_exports.remove(&resource.header.uid);
            let error = resource.entry.as_ref().err().or(refusal.as_ref());
            let condition = match (
                error.or(foreign.get(key)).or(failures.get(key)),
                &resource.entry,
            ) {
                (Some(error), _) => error.into(),
                (None, entry) => Condition::synced(
                    "InForce",
                    entry
                        .iter()
                        .flat_map(ConfigEntry::warnings)
                        .collect::<Vec<_>>()
                        .join("; "),
                ),
            };
            reports.push((resource.clone(), condition));
        }
        Ok(())
    }

    /// Returns the resources whose exports the servers accept, and the error of each other resource by its UID.
    /// All exports are one entry, which one namespace's mistake must not block for the others.
    async fn acceptable_exports(
        &self,
        selection: &Selection,
        stored: Option<&ConfigEntry>,
    ) -> Result<(Vec<Arc<Resource>>, HashMap<String, Error>)> {
        let check = async |resources: &[Arc<Resource>]| {
            let Some(entry) = merge_exports(resources)? else {
                return Ok(());
            };
            let entry = self.marked(entry)?.with_indexes(0, 0);
            if stored.is_some_and(|stored| stored.clone().with_indexes(0, 0) == entry) {
                return Ok(());
            }
            self.remote
                .config()
                .plan([ConfigChange::put(entry)])
                .await
                .map(drop)
        };
        let mut accepted = selection.exports.clone();
        let mut refused = HashMap::new();
        if check(&accepted).await.is_err() {
            accepted.clear();
            for resource in &selection.exports {
                accepted.push(resource.clone());
                match check(&accepted).await {
                    Ok(()) => {}
                    Err(error) if is_transient(&error) => return Err(error),
                    Err(error) => {
                        accepted.pop();
                        refused.insert(resource.header.uid.clone(), error);
                    }
                }
            }
        }
        Ok((accepted, refused))
    }

    /// Applies `changes` together if the servers accept that, since entries can depend on each other. Otherwise
    /// applies them one by one, for as long as that gets any further.
    async fn apply(&self, mut changes: Vec<ConfigChange>) -> Failures {
        let config = self.remote.config();
        let mut failures = Failures::new();
        if changes.is_empty() || (changes.len() > 1 && config.apply(changes.clone()).await.is_ok())
        {
            return failures;
        }
        loop {
            failures.clear();
            let mut outage = None;
            for change in &changes {
                let outcome = match outage.clone() {
                    Some(error) => Err(error),
                    None => config.apply([change.clone()]).await,
                };
                if let Err(error) = outcome {
                    outage = Some(error.clone()).filter(is_transient);
                    failures.insert(change.key.clone(), error);
                }
            }
            if failures.is_empty() || failures.len() == changes.len() {
                return failures;
            }
            changes.retain(|change| failures.contains_key(&change.key));
        }
    }

    fn marked(&self, entry: ConfigEntry) -> Result<ConfigEntry> {
        entry.with_meta(OWNER, &self.args.cluster_name)
    }

    fn owns(&self, entry: &ConfigEntry) -> bool {
        entry.meta().get(OWNER) == Some(&self.args.cluster_name)
    }
}

fn is_transient(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::TimedOut)
}
