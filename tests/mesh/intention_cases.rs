//! Runs the cases in `tests/data/intention-cases.json`, both offline and against a live cluster.

use meshpact::{
    Cluster, ErrorKind, Files, IntentionCase, Source, Target,
    model::{Action, ConfigEntry, Scope, ServiceKey},
    parts::{ConfigChange, Policy},
};
use serde::Deserialize;
use serde_json::json;

use crate::support::*;

const CASES_JSON: &str = include_str!("../data/intention-cases.json");

#[derive(Deserialize)]
struct CaseFile {
    cases: Vec<Case>,
}

#[derive(Deserialize)]
struct Case {
    name: String,
    default: Action,
    entries: Vec<ConfigEntry>,
    source: CaseService,
    destination: CaseService,
    request: Option<Request>,
    expect: Action,
}

/// The source or the destination of a case.
#[derive(Deserialize)]
struct CaseService {
    name: String,
    namespace: Option<String>,
    partition: Option<String>,
    peer: Option<String>,
}

#[derive(Deserialize)]
struct Request {
    method: String,
    path: String,
    headers: Vec<(String, String)>,
}

impl CaseService {
    fn key(&self) -> ServiceKey {
        let or_default = |name: &Option<String>| name.clone().unwrap_or("default".into());
        let scope = Scope::new(
            or_default(&self.partition).parse().unwrap(),
            self.peer.as_ref().map(|peer| peer.parse().unwrap()),
        );
        scope.service(
            or_default(&self.namespace).parse().unwrap(),
            self.name.parse().unwrap(),
        )
    }
}

impl Case {
    fn is_allowed_by(&self, policy: &Policy) -> bool {
        let Some(Request {
            method,
            path,
            headers,
        }) = &self.request
        else {
            return policy.decide(&self.source.key()).is_allowed();
        };
        let mut request = http::Request::builder().method(method.as_str()).uri(path);
        for (name, value) in headers {
            request = request.header(name, value);
        }
        policy
            .decide_request(&self.source.key(), &mut request.body(()).unwrap())
            .unwrap()
            .is_allowed()
    }
}

fn read_cases(text: &str) -> Vec<IntentionCase> {
    let mut files = Files::default();
    files.read("cases", text.as_bytes()).unwrap();
    files.intention_cases().unwrap()
}

#[test]
fn every_case_is_decided_offline_as_labelled() {
    let cases = read_cases(CASES_JSON);
    assert_eq!(cases.len(), 60);
    for case in cases {
        assert_eq!(case.run(), Ok(()), "{}", case.name());
    }
}

#[test]
fn the_documented_case_passes_and_fails_with_the_wrong_label() {
    let (_, rest) = include_str!("../../docs/policy.md")
        .split_once("```json")
        .unwrap();
    let (example, _) = rest.split_once("```").unwrap();
    read_cases(example)[0].run().unwrap();
    let wrong = read_cases(&example.replace(r#""expect": "allow""#, r#""expect": "deny""#));
    assert_error(
        wrong[0].run(),
        ErrorKind::Conflict,
        "expected deny, but it is allowed by the intention web@west => db",
    );
}

#[tokio::test]
async fn every_case_is_decided_by_a_cluster_as_labelled() {
    let CaseFile { cases } = serde_json::from_str(CASES_JSON).unwrap();
    assert_eq!(cases.len(), 60);
    for case in cases {
        let cluster = Cluster::builder("east")
            .default_policy(case.default)
            .start()
            .await
            .unwrap();
        let stored = cluster
            .intentions()
            .policy(&case.destination.key())
            .await
            .unwrap();
        let written = cluster
            .config()
            .apply(case.entries.iter().cloned().map(ConfigChange::put))
            .await;
        written.unwrap();
        assert_eq!(
            case.is_allowed_by(&stored.get()),
            case.expect == Action::Allow,
            "{}",
            case.name
        );
    }
}

#[tokio::test]
async fn a_decision_names_the_rule_that_made_it() {
    let east = cluster("east").await;
    let intentions = east.intentions();
    let shop = Target::from("db").namespace("shop");
    let decision = async |source: Source, destination: Target| {
        intentions
            .check(source, destination)
            .await
            .unwrap()
            .to_string()
    };
    assert_eq!(
        decision("web".into(), "db".into()).await,
        "denied by the default policy"
    );

    intentions
        .allow(
            Source::from("*").namespace("*"),
            Target::from("*").namespace("*"),
        )
        .await
        .unwrap();
    intentions.deny("web", &shop).await.unwrap();
    intentions
        .allow(Source::peer("west", "*"), "db")
        .await
        .unwrap();
    assert_eq!(
        decision("web".into(), "db".into()).await,
        "allowed by the intention */* => */* (precedence 1)"
    );
    assert_eq!(
        decision("web".into(), shop.clone()).await,
        "denied by the intention web => shop/db (precedence 9)"
    );
    assert_eq!(
        decision(Source::peer("west", "web"), "DB".into()).await,
        "allowed by the intention *@west => db (precedence 8)"
    );

    intentions.remove("web", &shop).await.unwrap();
    assert!(intentions.check("web", shop).await.unwrap().is_allowed());
}

#[test]
fn a_header_regex_matches_the_whole_value_even_if_it_is_not_utf_8() {
    let decide = |matcher: serde_json::Value, value: &[u8]| {
        let permissions = json!([{"Action": "deny", "HTTP": {"Header": [matcher]}}]);
        let entry = entry_from_json(json!({
            "Kind": "service-intentions",
            "Name": "db",
            "Sources": [{"Name": "web", "Permissions": permissions}],
        }));
        let db = ServiceKey::new("db".parse().unwrap());
        let web = ServiceKey::new("web".parse().unwrap());
        let mut request = http::Request::builder()
            .header("x-role", value)
            .body(())
            .unwrap();
        Policy::new(&db, Action::Allow, [&entry])
            .decide_request(&web, &mut request)
            .unwrap()
            .is_allowed()
    };
    assert!(!decide(
        json!({"Name": "x-role", "Regex": ".*guest.*"}),
        b"\xffguest"
    ));
    assert!(!decide(json!({"Name": "x-role", "Regex": "a|ab"}), b"ab"));
    assert!(decide(json!({"Name": "x-role", "Regex": "a|b"}), b"ab"));
}
