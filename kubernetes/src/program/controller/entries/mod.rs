//! Keeps the servers' config entries equal to the custom resources. `diff` works out the writes, and `writer`
//! sends them.

mod diff;
mod writer;

use std::{sync::Arc, time::Duration};

use futures_util::{StreamExt, future::try_join_all, stream};
use meshpact::{Error, Result, model::ConfigEntry};
use tokio::{sync::watch, time::sleep};

use self::{diff::Comparison, writer::Writer};
use super::{Controller, RESYNC_INTERVAL, status::Condition};
use crate::config::{
    Resources,
    resource::{ENTRY_KINDS, Resource},
    selection::Selection,
};

const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Resources, each with the reason if it is not in force.
type Reports = Vec<(Arc<Resource>, Result<()>)>;

impl Controller {
    /// Never returns. Statuses are written beside the entries, so that many of them cannot delay a deny.
    pub(super) async fn sync_entries(&self, resources: Resources) {
        let (sender, receiver) = watch::channel(Reports::new());
        tokio::join!(
            self.write_entries(resources, sender),
            self.write_statuses(receiver)
        );
    }

    async fn write_entries(&self, mut resources: Resources, reports: watch::Sender<Reports>) {
        let mut writer = Writer::new(self.remote.config());
        loop {
            let selection = resources.select();
            // These watches also wake up for the controller's own writes, which can unblock others.
            let lists =
                ENTRY_KINDS.map(|(.., kind)| async move { self.remote.config().list(kind).await });
            let lists = try_join_all(lists).await.unwrap_or_default();
            let outcome = self.reconcile(&selection, &mut writer, &resources).await;
            let delay = if outcome.is_err() || lists.is_empty() {
                RETRY_DELAY
            } else {
                RESYNC_INTERVAL
            };
            let mut latest =
                outcome.unwrap_or_else(|error| waiting_for_servers(&selection, &error));
            latest.extend(
                selection
                    .refused
                    .into_iter()
                    .map(|(it, error)| (it, Err(error))),
            );
            reports.send_replace(latest);

            let changes = lists
                .into_iter()
                .map(|mut list| stream::once(async move { _ = list.changed().await }).boxed());
            let mut stored_changes = stream::select_all(changes);
            tokio::select! {
                () = resources.changed() => {}
                Some(()) = stored_changes.next() => {}
                () = sleep(delay) => {}
            }
        }
    }

    async fn reconcile(
        &self,
        selection: &Selection,
        writer: &mut Writer,
        resources: &Resources,
    ) -> Result<Reports> {
        let comparison = Comparison {
            selection,
            cluster_name: &self.args.cluster_name,
            admin_namespace: &self.args.namespace,
        };
        let diff = comparison.with(self.remote.config().export().await?)?;
        writer
            .send(&diff.writes, || resources.has_changed())
            .await?;
        let written = diff
            .writes
            .iter()
            .filter_map(|write| write.resource.clone().zip(writer.outcome_of(write)));
        Ok(written.chain(diff.settled).collect())
    }

    async fn write_statuses(&self, mut reports: watch::Receiver<Reports>) {
        while reports.changed().await.is_ok() {
            let latest = reports.borrow_and_update().clone();
            for (resource, outcome) in &latest {
                let warnings =
                    Vec::from_iter(resource.entry.iter().flat_map(ConfigEntry::warnings));
                let condition = match outcome {
                    Ok(()) => Condition::synced("InForce", warnings.join("; ")),
                    Err(error) => error.into(),
                };
                self.report(&resource.header, &condition).await;
            }
        }
    }
}

/// Reports an outage on the resources that have changed since their last status. The others are as they were.
fn waiting_for_servers(selection: &Selection, error: &Error) -> Reports {
    let is_new = |it: &&Arc<Resource>| {
        it.header.status["conditions"][0]["observedGeneration"] != it.header.generation
    };
    let selected = selection.entries.values().chain(&selection.exports);
    selected
        .filter(is_new)
        .map(|it| (it.clone(), Err(error.clone())))
        .collect()
}
