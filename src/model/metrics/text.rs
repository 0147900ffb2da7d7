//! The Prometheus text format.

use std::fmt::{self, Display, Formatter, Write};

use super::family::{Family, Kind, Sample, Value};

pub(crate) const METRICS_CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The labels of one line, with their braces.
struct Labels<'a> {
    sample: &'a Sample,
    /// The value of the label `le`, if the line is a histogram's bucket.
    upper_bound: Option<f64>,
}

impl Display for Family {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let name = &self.name;
        let kind = match self.kind {
            Kind::Counter => "counter",
            Kind::Gauge => "gauge",
            Kind::Histogram => "histogram",
        };
        writeln!(f, "# HELP {name} {}", self.help)?;
        writeln!(f, "# TYPE {name} {kind}")?;
        for sample in &self.samples {
            let labels = Labels {
                sample,
                upper_bound: None,
            };
            match &sample.value {
                Value::Counter(count) => writeln!(f, "{name}{labels} {count}")?,
                Value::Gauge(value) => writeln!(f, "{name}{labels} {value}")?,
                Value::Histogram(histogram) => {
                    for bucket in histogram.buckets() {
                        let labels = Labels {
                            sample,
                            upper_bound: Some(bucket.upper_bound),
                        };
                        writeln!(f, "{name}_bucket{labels} {}", bucket.cumulative_count)?;
                    }
                    writeln!(f, "{name}_sum{labels} {}", histogram.sum())?;
                    writeln!(f, "{name}_count{labels} {}", histogram.count())?;
                }
            }
        }
        Ok(())
    }
}

impl Display for Labels<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut separator = '{';
        for (name, value) in self.sample.labels() {
            write!(f, "{separator}{name}=")?;
            write_quoted(f, value)?;
            separator = ',';
        }
        match self.upper_bound {
            Some(bound) if bound.is_finite() => write!(f, "{separator}le=\"{bound}\"}}"),
            Some(_) => write!(f, "{separator}le=\"+Inf\"}}"),
            None if self.sample.labels.is_empty() => Ok(()),
            None => f.write_char('}'),
        }
    }
}

fn write_quoted(f: &mut Formatter<'_>, text: &str) -> fmt::Result {
    f.write_char('"')?;
    for character in text.chars() {
        match character {
            '\\' => f.write_str(r"\\")?,
            '"' => f.write_str(r#"\""#)?,
            '\n' => f.write_str(r"\n")?,
            other => f.write_char(other)?,
        }
    }
    f.write_char('"')
}
