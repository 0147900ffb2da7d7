//! Sends the same DNS queries to Consul and to our server with `dig`, and compares the responses.
//! Both servers hold the same catalog.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::host::Host;

const SERVICES: &str = "
    db.service.consul  db.service.dc1.consul  Db.SERVICE.Consul  db.service.dc2.consul
    primary.db.service.consul  PRIMARY.db.service.consul  replica.db.service.dc1.consul
    v1.2.db.service.consul  absent.db.service.consul
    _db._tcp.service.consul  _db._primary.service.dc1.consul  _db._udp.service.consul
    six.service.consul  twins.service.consul  outside.service.consul
    failing.service.consul  stranded.service.consul  absent.service.consul
    db.connect.consul  native.connect.consul  six.connect.consul  db.nonsense.consul";

/// Groups of names, each with the record types to query. For other types, Consul 1.7.3 returns
/// records of the wrong type, or is wrong about whether the name exists.
const QUESTIONS: [(&str, &str); 6] = [
    (SERVICES, "A AAAA SRV"),
    (
        "one.node.consul ONE.node.dc1.consul v6.node.consul down.node.consul absent.node.consul",
        "A AAAA TXT",
    ),
    ("named.service.consul", "A SRV"),
    ("_db._tcp.consul _db._replica.dc1.consul", "SRV"),
    ("c0000201.addr.dc1.consul", "A"),
    ("20010db8000000000000000000000001.addr.consul", "AAAA"),
];

/// A response as dig printed it, without the parts that are expected to vary.
#[derive(Debug, PartialEq)]
struct DnsResponse {
    status: String,
    flags: String,
    edns: bool,
    /// The records of each section, sorted.
    sections: BTreeMap<String, Vec<String>>,
}

#[tokio::test]
#[ignore = "needs Consul and dig; run scripts/interop"]
async fn responses_match_consuls() {
    let hosts = Host::both().await;
    let service = |name: &str, mut fields: Value| {
        fields["Service"] = name.into();
        json!({"Service": fields})
    };
    let with_check = |mut entry: Value, status: &str| {
        entry["Check"] =
            json!({"Name": "up", "Status": status, "ServiceID": entry["Service"]["Service"]});
        entry
    };
    let weights = json!({"Passing": 10, "Warning": 2});
    let replica =
        json!({"Port": 5433, "Tags": ["replica"], "Address": "192.0.2.20", "Weights": weights});
    let proxy =
        json!({"Port": 9000, "Kind": "connect-proxy", "Proxy": {"DestinationServiceName": "db"}});
    for (node, mut entry) in [
        (
            "one",
            service(
                "db",
                json!({"Port": 5432, "Tags": ["primary", "v1.2"], "Weights": weights}),
            ),
        ),
        ("two", with_check(service("db", replica), "warning")),
        (
            "v6",
            service("db", json!({"Port": 5434, "Tags": ["replica"]})),
        ),
        (
            "one",
            service("six", json!({"Port": 6, "Address": "2001:db8::66"})),
        ),
        ("one", service("twins", json!({"ID": "a", "Port": 1}))),
        ("one", service("twins", json!({"ID": "b", "Port": 2}))),
        (
            "one",
            service("named", json!({"Port": 80, "Address": "two.node.consul"})),
        ),
        (
            "one",
            service("outside", json!({"Port": 80, "Address": "db.example"})),
        ),
        (
            "one",
            with_check(service("failing", json!({"Port": 80})), "critical"),
        ),
        ("one", service("db-proxy", proxy)),
        (
            "two",
            service("native", json!({"Port": 443, "Connect": {"Native": true}})),
        ),
        ("down", service("stranded", json!({"Port": 80}))),
        (
            "down",
            json!({"Check": {"Name": "power", "Status": "critical"}}),
        ),
    ] {
        entry["Node"] = node.into();
        let (address, meta) = match node {
            "one" => (json!("192.0.2.1"), json!({"rack": "r1", "zone": "a b"})),
            "two" => (json!("192.0.2.2"), json!({})),
            "down" => (json!("192.0.2.3"), json!({})),
            _ => (json!("2001:db8::6"), json!({})),
        };
        entry["Address"] = address;
        entry["NodeMeta"] = meta;
        register(&hosts, entry).await;
    }

    let mut questions = Vec::new();
    let mut differences = Vec::new();
    for (names, record_types) in QUESTIONS {
        for name in names.split_whitespace() {
            questions.extend(
                record_types
                    .split(' ')
                    .map(|record_type| format!("{name} {record_type}")),
            );
        }
    }
    for transport in ["+noedns", "+bufsize=1232", "+tcp"] {
        let [consul, ours] = query_both(&hosts, transport, &questions).await;
        for ((question, consul), ours) in questions.iter().zip(consul).zip(ours) {
            let consul = consul.with_our_differences();
            if consul != ours {
                differences.push(format!(
                    "{question} {transport}\n  Consul: {consul:?}\n  ours:   {ours:?}"
                ));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}

#[tokio::test]
#[ignore = "needs Consul and dig; run scripts/interop"]
async fn a_long_response_is_truncated_to_fit_the_transport() {
    let hosts = Host::both().await;
    for n in 1..=100 {
        let node = format!("n{n}");
        let address = format!("192.0.2.{n}");
        register(
            &hosts,
            json!({"Node": node, "Address": address, "Service": {"Service": "web", "Port": 80}}),
        )
        .await;
    }
    let questions = ["A", "SRV"].map(|record_type| format!("web.service.consul {record_type}"));
    for (transport, counts) in [
        ("+noedns", 3..=3),
        ("+bufsize=512", 3..=3),
        ("+bufsize=1232", 10..=99),
        ("+bufsize=4096", 50..=100),
        ("+tcp", 100..=100),
    ] {
        for response in query_both(&hosts, transport, &questions)
            .await
            .iter()
            .flatten()
        {
            let records = &response.sections["ANSWER"];
            let context = format!("{transport}: {response:?}");
            assert!(
                counts.contains(&records.len()) && response.flags == "qr aa rd",
                "{context}"
            );
            // The additional section has an address for each SRV target that survived the
            // truncation, and for no other name.
            let targets = records
                .iter()
                .filter(|record| record.contains(" SRV "))
                .flat_map(|record| record.rsplit(' ').next());
            let additional = response.sections.get("ADDITIONAL").into_iter().flatten();
            assert!(
                targets.eq(additional.flat_map(|record| record.split(' ').next())),
                "{context}"
            );
        }
    }
}

async fn register(hosts: &[Host; 2], entry: Value) {
    for host in hosts {
        host.request("PUT", "catalog/register", &entry)
            .await
            .assert_status_and_body(200, "true");
    }
}

/// Runs dig once for each host, with all the questions. `+ignore` stops dig from retrying over TCP
/// when a response is truncated.
async fn query_both(
    hosts: &[Host; 2],
    transport: &str,
    questions: &[String],
) -> [Vec<DnsResponse>; 2] {
    let args = format!("+ignore {transport} {}", questions.join(" "));
    let output: [_; 2] = tokio::join!(hosts[0].dig(&args), hosts[1].dig(&args)).into();
    output.map(|output| {
        let responses: Vec<_> = output
            .split(";; Got answer:")
            .skip(1)
            .map(DnsResponse::parse)
            .collect();
        assert_eq!(responses.len(), questions.len(), "{output}");
        responses
    })
}

impl DnsResponse {
    /// Converts Consul's response to the one that we should give, by applying our known
    /// differences.
    fn with_our_differences(mut self) -> Self {
        // We return a node's metadata only for TXT queries, and never repeat a record.
        if let Some(additional) = self.sections.get_mut("ADDITIONAL") {
            additional.retain(|record| !record.contains(" IN TXT "));
            additional.dedup();
        }
        self.sections.retain(|_, records| !records.is_empty());
        if self.status == "SERVFAIL" {
            self.flags = self.flags.replace(" aa", "");
        } else if !self.sections.contains_key("ANSWER") {
            // Consul omits the SOA record from an empty response about a node.
            let soa = "consul. 0 IN SOA ns.consul. hostmaster.consul. SERIAL 3600 600 86400 0";
            self.sections
                .entry("AUTHORITY".into())
                .or_insert(vec![soa.into()]);
        }
        self
    }

    fn parse(output: &str) -> Self {
        let value_after = |label| {
            output
                .split_once(label)
                .unwrap()
                .1
                .split([',', ';'])
                .next()
                .unwrap()
                .into()
        };
        let mut sections = BTreeMap::new();
        for paragraph in output.split("\n\n") {
            if let Some((name, records)) = paragraph.split_once(" SECTION:\n") {
                let mut records: Vec<_> = records.lines().map(normalize_record).collect();
                records.sort();
                sections.insert(name.rsplit(' ').next().unwrap().into(), records);
            }
        }
        let edns = output.contains("OPT PSEUDOSECTION");
        Self {
            status: value_after("status: "),
            flags: value_after(";; flags: "),
            edns,
            sections,
        }
    }
}

/// Normalizes a record's whitespace, and masks the serial number of an SOA record.
fn normalize_record(line: &str) -> String {
    let mut words: Vec<_> = line.split_whitespace().collect();
    if words.get(3) == Some(&"SOA") {
        words[6] = "SERIAL";
    }
    words.join(" ")
}
