//! Keeps a copy of all the objects of one kind, through a list and a watch.
//!
//! A copy is replaced only by a complete list. So it is never empty, or partial, because a list has failed.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::StreamExt;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::{
        watcher,
        watcher::{Error as WatchError, Event},
    },
};
use meshpact::{
    Error, ErrorKind, Result,
    parts::{Lifecycle, PersistentMap},
};
use tokio::sync::watch;

use crate::{error::from_kube, object::Object};

/// After how many seconds a watch is opened again. This bounds how long a silent connection goes unnoticed.
const WATCH_TIMEOUT_SECONDS: u32 = 60;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ObjectKey {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

pub(crate) type Objects<T> = PersistentMap<ObjectKey, Arc<T>>;

pub(crate) struct Snapshot<T> {
    pub(crate) objects: Objects<T>,
    /// Why `objects` may be out of date, or `None` while the watch works.
    pub(crate) failure: Option<Error>,
}

pub(crate) type Collection<T> = watch::Receiver<Snapshot<T>>;

/// Extracts what is needed from an object, given what was extracted from its previous version. Returns
/// `None` to leave the object out.
pub(crate) trait Extract<T>:
    Fn(DynamicObject, Option<&T>) -> Option<T> + Send + Sync + 'static
{
}

impl<T, F: Fn(DynamicObject, Option<&T>) -> Option<T> + Send + Sync + 'static> Extract<T> for F {}

/// The objects to watch.
pub(crate) struct Source {
    api: Api<Object>,
    plural: String,
    config: watcher::Config,
}

pub(crate) fn api_resource(api_version: &str, kind: &str, plural: &str) -> ApiResource {
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, kind), plural)
}

impl ObjectKey {
    pub(crate) fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    fn of(object: &DynamicObject) -> Self {
        Self {
            namespace: object.metadata.namespace.clone().unwrap_or_default(),
            name: object.metadata.name.clone().unwrap_or_default(),
        }
    }
}

impl Source {
    /// Selects the objects in `namespace`, or else in every namespace.
    pub(crate) fn new(client: &Client, resource: &ApiResource, namespace: Option<&str>) -> Self {
        let api = match namespace {
            Some(namespace) => Api::namespaced_with(client.clone(), namespace, resource),
            None => Api::all_with(client.clone(), resource),
        };
        Self {
            api,
            plural: resource.plural.clone(),
            config: watcher::Config::default().timeout(WATCH_TIMEOUT_SECONDS),
        }
    }

    pub(crate) fn with_labels(self, selector: &str) -> Self {
        Self {
            config: self.config.labels(selector),
            ..self
        }
    }

    /// Lists the objects, and keeps the copy current for as long as `lifecycle` runs. Fails if the first list
    /// does.
    pub(crate) async fn watch<T: PartialEq + Send + Sync + 'static>(
        self,
        extract: impl Extract<T>,
        lifecycle: &Lifecycle,
    ) -> Result<Collection<T>> {
        let stopped = Error::new(ErrorKind::Unavailable, "the watch has stopped");
        let (sender, mut collection) = watch::channel(Snapshot {
            objects: Objects::default(),
            failure: Some(stopped.clone()),
        });
        lifecycle.spawn(async move {
            let mut delay = FIRST_RETRY_DELAY;
            loop {
                let error = self.follow(&extract, &sender).await;
                if sender.borrow().failure.is_none() {
                    tracing::warn!(%error, "keeping the last known objects");
                    delay = FIRST_RETRY_DELAY;
                }
                sender.send_modify(|snapshot| snapshot.failure = Some(error));
                tokio::time::sleep(delay).await;
                delay = MAX_RETRY_DELAY.min(delay * 2);
            }
        });
        collection.changed().await.map_err(|_| stopped)?;
        let failure = collection.borrow().failure.clone();
        failure.map_or(Ok(collection), Err)
    }

    /// Lists the objects and applies their changes, until the first error. Starting over with a list, rather
    /// than resuming the watch, handles an expired watch and tells when the copy is current again.
    async fn follow<T: PartialEq>(
        &self,
        extract: &impl Extract<T>,
        sender: &watch::Sender<Snapshot<T>>,
    ) -> Error {
        let parse = |Object(object)| {
            let key = ObjectKey::of(&object);
            let previous = sender.borrow().objects.get(&key).cloned();
            (key, extract(object, previous.as_deref()).map(Arc::new))
        };
        let mut listed = Objects::default();
        let mut events = pin!(watcher(self.api.clone(), self.config.clone()));
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed = Objects::default(),
                Ok(Event::InitApply(object)) => _ = set(&mut listed, parse(object)),
                Ok(Event::InitDone) => {
                    let objects = std::mem::take(&mut listed);
                    sender.send_replace(Snapshot {
                        objects,
                        failure: None,
                    });
                }
                Ok(Event::Apply(object)) => {
                    let change = parse(object);
                    sender.send_if_modified(|snapshot| set(&mut snapshot.objects, change));
                }
                Ok(Event::Delete(object)) => {
                    let change = (ObjectKey::of(&object.0), None);
                    sender.send_if_modified(|snapshot| set(&mut snapshot.objects, change));
                }
                Err(error) => return self.describe(error),
            }
        }
        Error::new(
            ErrorKind::Unavailable,
            format_args!("the watch of {} has ended", self.plural),
        )
    }

    fn describe(&self, error: WatchError) -> Error {
        let plural = &self.plural;
        match error {
            WatchError::InitialListFailed(error) => {
                from_kube(format_args!("list {plural}"), &error)
            }
            error => Error::new(
                ErrorKind::Unavailable,
                format_args!("cannot watch {plural}: {error}"),
            ),
        }
    }
}

/// Sets or removes an object, and returns whether that changed anything.
fn set<T: PartialEq>(objects: &mut Objects<T>, (key, value): (ObjectKey, Option<Arc<T>>)) -> bool {
    let has_changed = objects.get(&key) != value.as_ref();
    match value {
        Some(value) if has_changed => objects.insert(key, value),
        Some(_) => {}
        None => objects.remove(&key),
    }
    has_changed
}

/// Waits until any of `collections` changes.
pub(crate) async fn any_changed<T>(collections: &mut [Collection<T>]) {
    let changes = collections.iter_mut().map(|it| Box::pin(changed(it)));
    futures_util::future::select_all(changes).await;
}

/// Waits until `collection` changes, which it never does once its task has stopped.
pub(crate) async fn changed<T>(collection: &mut Collection<T>) {
    if collection.changed().await.is_err() {
        std::future::pending().await
    }
}
