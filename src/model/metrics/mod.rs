//! Metrics, as values and in the Prometheus text format.
//!
//! There is no metrics registry. A [`Metrics`] holds callbacks that read the current values from
//! the components that own them each time the metrics are requested.
//!
//! Each component writes its samples and its traffic edges to an `encoder`, and `traffic` turns
//! those edges into more samples. `merge` combines the samples of all the components into the
//! values in `family`, which `text` and `collector` then present.

#[cfg(feature = "prometheus-client")]
mod collector;
mod encoder;
pub(crate) mod family;
mod merge;
mod text;
mod traffic;

use std::{collections::BTreeMap, fmt, sync::Arc};

use smol_str::SmolStr;

use self::family::Family;
pub(crate) use self::{encoder::Encoder, text::METRICS_CONTENT_TYPE};
use super::traffic::edge::Edge;
use crate::runtime::error::{Quoted, Result, ensure};

/// A handle to the metrics of a cluster, workload or proxy, or of [several](Self::merge).
///
/// Every use reads the current values. The `Display` implementation writes them in the Prometheus
/// text format, and [`families`](Self::families) returns them as values. With the feature
/// `prometheus-client`, the handle is a collector for that crate's registry.
///
/// ```
/// # #[tokio::main] async fn main() -> meshpact::Result<()> {
/// let east = meshpact::Cluster::builder("east").start().await?;
/// assert!(east.metrics().to_string().contains("meshpact_leader 1"));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Metrics {
    components: Vec<Component>,
}

/// The metrics of one cluster, workload or proxy.
#[derive(Clone)]
struct Component {
    collect: Arc<dyn Fn(&mut Encoder) + Send + Sync>,
    /// The labels that the host program has added.
    labels: BTreeMap<SmolStr, SmolStr>,
}

impl Metrics {
    /// Returns a handle to both these metrics and `other`, in which every metric and every series
    /// appears once. To merge many handles, `collect` them.
    ///
    /// Where both have a series with the same labels, counters and histograms are added, and a
    /// gauge shows the worse value. For example, `ready` is 1 only if every proxy is ready. If the
    /// handles belong to different clusters, every series gets the label `cluster`.
    /// To keep the series of two handles in the same cluster apart, first give each handle its own
    /// label with [`with_label`](Self::with_label).
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let cluster = meshpact::Cluster::builder("east").start().await?;
    /// let web = cluster.workload("web").await?;
    /// let api = cluster.workload("api").await?;
    /// let text = web.metrics().merge(api.metrics()).to_string();
    /// assert_eq!(text.matches("# TYPE meshpact_connections_shed_total").count(), 1);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn merge(mut self, other: Self) -> Self {
        self.components.extend(other.components);
        self
    }

    /// Returns a handle that adds a label to every series that has no label called `name`.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let cluster = meshpact::Cluster::builder("east").start().await?;
    /// let metrics = cluster.metrics().with_label("tenant", "blue")?;
    /// assert!(metrics.to_string().contains(r#"meshpact_leader{tenant="blue"} 1"#));
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if `value` is empty, or if `name` is not a Prometheus label name or is
    /// reserved, as `le` and the names that start with `__` are.
    pub fn with_label(mut self, name: &str, value: &str) -> Result<Self> {
        ensure!(
            name.starts_with(|first: char| !first.is_ascii_digit())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'),
            Invalid,
            "the label name {} must be letters, digits and underscores, and not start with a digit",
            Quoted(name)
        );
        ensure!(
            name != "le" && !name.starts_with("__"),
            Invalid,
            "Prometheus reserves the label name {}",
            Quoted(name)
        );
        ensure!(
            !value.is_empty(),
            Invalid,
            "the label {} needs a value",
            Quoted(name)
        );
        for component in &mut self.components {
            component
                .labels
                .entry(name.into())
                .or_insert_with(|| value.into());
        }
        Ok(self)
    }

    /// Returns the current value of every metric, in the order of their names. Use this to pass the
    /// metrics to another metrics system.
    ///
    /// ```
    /// use meshpact::metrics::Value;
    ///
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let cluster = meshpact::Cluster::builder("east").start().await?;
    /// for family in cluster.metrics().families() {
    ///     for sample in family.samples() {
    ///         let labels: Vec<_> = sample.labels().collect();
    ///         if let Value::Gauge(value) = sample.value() {
    ///             println!("{} {labels:?} {value}", family.name());
    ///         }
    ///     }
    /// }
    /// # Ok(()) }
    /// ```
    pub fn families(&self) -> Vec<Family> {
        merge::families(self.scrape())
    }

    /// Returns the service-to-service traffic that a workload or proxy has counted, or that has
    /// been reported to a cluster. An edge is dropped after an hour without traffic.
    ///
    /// A merged handle returns each edge once for each cluster, even if a workload has counted the
    /// edge and also reported it to the cluster.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> meshpact::Result<()> {
    /// # let cluster = meshpact::Cluster::builder("east").start().await?;
    /// # let web = cluster.workload("web").await?;
    /// for edge in web.metrics().edges() {
    ///     let errors = edge.figures.errors;
    ///     let p99 = edge.figures.latency(0.99);
    ///     println!("{} to {}: {errors} errors, p99 {p99:?}", edge.source, edge.destination);
    /// }
    /// # Ok(()) }
    /// ```
    pub fn edges(&self) -> Vec<Edge> {
        merge::edges(self.scrape())
    }

    /// Creates a handle that calls `collect` on every scrape.
    pub(crate) fn new(collect: impl Fn(&mut Encoder) + Send + Sync + 'static) -> Self {
        Self {
            components: vec![Component {
                collect: Arc::new(collect),
                labels: BTreeMap::new(),
            }],
        }
    }

    /// Returns a handle whose last component also calls `collect_more` on every scrape.
    pub(crate) fn with_collector(
        mut self,
        collect_more: impl Fn(&mut Encoder) + Send + Sync + 'static,
    ) -> Self {
        let Some(component) = self.components.last_mut() else {
            return Self::new(collect_more);
        };
        let collect = component.collect.clone();
        component.collect = Arc::new(move |encoder| {
            collect(encoder);
            collect_more(encoder);
        });
        self
    }

    /// Reads the current values of each component.
    fn scrape(&self) -> Vec<Encoder> {
        let scrape = |component: &Component| {
            let mut encoder = Encoder {
                extra_labels: component.labels.clone(),
                ..Encoder::default()
            };
            (component.collect)(&mut encoder);
            encoder
        };
        self.components.iter().map(scrape).collect()
    }
}

/// [Merges](Metrics::merge) all the handles.
impl FromIterator<Metrics> for Metrics {
    fn from_iter<I: IntoIterator<Item = Self>>(handles: I) -> Self {
        let components = handles.into_iter().flat_map(|handle| handle.components);
        Self {
            components: components.collect(),
        }
    }
}

impl fmt::Display for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.families()
            .iter()
            .try_for_each(|family| write!(f, "{family}"))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
