//! Reads and runs intention test cases, which users write in files to check their intentions
//! without a cluster.

use http::Request;
use serde::Deserialize;

use super::policy::Policy;
use crate::{
    model::{
        Action, ConfigEntry, Namespace, Partition, PeerName, Scope, ServiceKey, ServiceName,
        document::{Document, UnknownKeys},
        files::Files,
    },
    policy::validation,
    runtime::error::{Result, ResultExt, ensure, error, try_map_items},
};

/// A test case for intentions: a call, the config entries in effect, and the expected decision.
/// Returned by [`Files::intention_cases`].
#[derive(Clone, Debug)]
pub struct IntentionCase {
    spec: CaseJson,
    entries: Vec<ConfigEntry>,
    request: Option<Request<()>>,
}

/// A test case as written in a file, apart from its `entries`, which are parsed separately, and its
/// `why`, which is a comment for readers.
#[derive(Clone, Debug, Deserialize)]
struct CaseJson {
    name: String,
    /// The default policy, which decides a call that no intention matches.
    #[serde(default)]
    default: Action,
    source: CaseService,
    destination: CaseService,
    request: Option<RequestJson>,
    expect: Action,
}

/// The source or the destination of a test case.
#[derive(Clone, Debug, Deserialize)]
struct CaseService {
    name: ServiceName,
    #[serde(default)]
    namespace: Namespace,
    #[serde(default)]
    partition: Partition,
    peer: Option<PeerName>,
}

/// The HTTP request of a test case. The method defaults to `GET`, and the path to `/`. A case that
/// has no request tests a TCP connection.
#[derive(Clone, Debug, Deserialize)]
struct RequestJson {
    method: Option<String>,
    path: Option<String>,
    #[serde(default)]
    headers: Vec<(String, String)>,
}

impl Files {
    /// Reads the test cases in the `cases` list of each file. `docs/policy.md` describes the
    /// format.
    ///
    /// # Errors
    ///
    /// Fails with `Invalid` if a case is malformed or a file has no cases. Fails with `Invalid`,
    /// `TooLarge` or `Unsupported` if an entry is refused, as by [`ConfigEntry::from_json`].
    pub fn intention_cases(&self) -> Result<Vec<IntentionCase>> {
        #[derive(Deserialize)]
        struct NoFields {}

        let cases = self.read_each(|document| {
            // This read only rejects unknown top-level keys.
            document.read::<NoFields>(UnknownKeys::RefuseExcept(&["cases", "note"]))?;
            let cases = try_map_items(
                "cases",
                document.get_all("cases").flat_map(Document::items),
                IntentionCase::read,
            )?;
            ensure!(
                !cases.is_empty(),
                Invalid.at("cases"),
                "at least one is required"
            );
            Ok(cases)
        });
        Ok(cases?.concat())
    }
}

impl IntentionCase {
    /// Returns the name of the test case.
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    /// Runs the test case.
    ///
    /// # Errors
    ///
    /// - `Conflict` if the decision is not the expected one. The error names the deciding rule.
    /// - `Invalid` or `Conflict` if the entries are not valid together.
    pub fn run(&self) -> Result<()> {
        let CaseJson {
            default,
            source,
            destination,
            expect,
            ..
        } = &self.spec;
        validation::check_entries(&self.entries)?;
        let policy = Policy::new(&destination.key(), *default, &self.entries);
        let decision = match self.request.clone() {
            Some(mut request) => policy.decide_request(&source.key(), &mut request),
            None => Ok(policy.decide(&source.key())),
        };
        let (allowed, reason) = match decision {
            Ok(decision) => (decision.is_allowed(), format!("it is {decision}")),
            Err(refusal) => (false, refusal.to_string()),
        };
        ensure!(
            allowed == (*expect == Action::Allow),
            Conflict,
            "expected {expect}, but {reason}"
        );
        Ok(())
    }

    fn read(document: &Document) -> Result<Self> {
        let spec: CaseJson = document.read(UnknownKeys::RefuseExcept(&["entries", "why"]))?;
        ensure!(
            !spec.name.contains(char::is_control),
            Invalid.at("name"),
            "may not contain control characters"
        );
        ensure!(
            spec.destination.peer.is_none(),
            Invalid.at("destination.peer"),
            "intentions protect local services only"
        );
        let entries = try_map_items(
            "entries",
            document.get_all("entries").flat_map(Document::items),
            ConfigEntry::from_document,
        )?;
        let request = spec
            .request
            .as_ref()
            .map(RequestJson::build)
            .transpose()
            .at("request")?;
        Ok(Self {
            spec,
            entries,
            request,
        })
    }
}

impl CaseService {
    fn key(&self) -> ServiceKey {
        Scope::new(self.partition.clone(), self.peer.clone())
            .service(self.namespace.clone(), self.name.clone())
    }
}

impl RequestJson {
    fn build(&self) -> Result<Request<()>> {
        let mut request = Request::builder()
            .method(self.method.as_deref().unwrap_or("GET"))
            .uri(self.path.as_deref().unwrap_or("/"));
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        request.body(()).map_err(|cause| error!(Invalid, "{cause}"))
    }
}
