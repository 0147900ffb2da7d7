//! Tests what the workloads behind an agent can do while no server answers.

use meshpact::{Result, Workload};
use serde_json::json;

use crate::{
    api::{Api, Reply},
    harness::*,
    raw::*,
    support::*,
};

/// A cluster in which `web` may call `db`, and an agent behind which `web` runs.
struct Machine {
    server: Api,
    agent: TappedAgent,
    web_token: String,
}

impl Machine {
    async fn start() -> Self {
        Self::with_agent_rules(READS_SERVICES).await
    }

    async fn with_agent_rules(rules: &str) -> Self {
        let server = Api::start_with_acls(cluster_builder("east")).await;
        echo_service(&server.cluster, "db").await;
        let intentions = server.cluster.intentions();
        intentions.allow("web", "db").await.unwrap();
        Self {
            agent: TappedAgent::with_rules(&server, rules).await,
            web_token: service_token(&server, "web").await,
            server,
        }
    }

    /// Starts `web` with a client of its own, as a new process would.
    async fn start_web(&self, token: &str) -> Result<Workload> {
        let client = try_connect(self.agent.api.address(), token).await?;
        with_timeout(client.workload("web")).await
    }

    /// Runs `web` until it has called `db`, and stops it. Returns its SPIFFE ID.
    async fn run_web_once(&self) -> String {
        let web = self.start_web(&self.web_token).await.unwrap();
        assert!(can_call(&web, "db").await);
        let id = web.id().to_string();
        drop(web);
        eventually(async || gauge(&self.agent.api, "meshpact_feed_clients") == 0).await;
        id
    }

    /// Asks the agent for the spare certificate of `id`. The CSR is of no use while no server answers.
    async fn ask_for_spare(&self, token: &str, id: &str) -> Reply {
        let request = json!({"URI": id, "CSR": ""});
        let agent = &self.agent.api;
        agent
            .request_with_token(token, "POST", "meshpact/sign?spare", request)
            .await
    }
}

#[tokio::test]
async fn a_workload_that_restarts_during_an_outage_carries_traffic_both_ways() {
    let machine = Machine::start().await;
    let cluster = &machine.server.cluster;
    cluster.intentions().allow("friend", "web").await.unwrap();
    machine.run_web_once().await;
    machine.agent.cut_off().await;

    let web = machine.start_web(&machine.web_token).await.unwrap();
    assert!(can_call(&web, "db").await);
    assert!(web.stale_for().is_some());
    // The registration stays at the agent, so tell the cluster about the listener directly.
    let address = serve_echo(web.listen("127.0.0.1:0").await.unwrap());
    let instance = loopback_instance("web", address.port()).native();
    cluster.catalog().register(instance).await.unwrap();
    let friend = workload(cluster, "friend").await;
    assert!(can_call(&friend, "web").await);
    assert!(!can_call(&workload(cluster, "stranger").await, "web").await);

    cluster.intentions().deny("friend", "web").await.unwrap();
    machine.agent.tap.link.forward_to(machine.server.address());
    eventually(async || !can_call(&friend, "web").await && web.stale_for().is_none()).await;
}

#[tokio::test]
async fn a_spare_certificate_is_only_for_the_token_and_the_identity_that_it_was_made_for() {
    let machine = Machine::start().await;
    let id = machine.run_web_once().await;
    // This token has the same rights, and the agent knows them, but it has had nothing signed.
    let other_token = service_token(&machine.server, "web").await;
    let other = try_connect(machine.agent.api.address(), &other_token).await;
    let _policy = other.unwrap().intentions().policy("web").await.unwrap();
    machine.agent.cut_off().await;

    let spare = machine.ask_for_spare(&machine.web_token, &id).await;
    spare.assert_status_and_body(200, "PRIVATE KEY");
    for (token, id) in [
        (other_token.as_str(), id.as_str()),
        ("", &id),
        (&machine.web_token, &id.replace("/svc/web", "/svc/db")),
    ] {
        let reply = machine.ask_for_spare(token, id).await;
        reply.assert_status_and_body(504, "no answer");
    }
    assert!(machine.start_web(&other_token).await.is_err());
}

#[tokio::test]
async fn a_token_that_was_deleted_before_the_outage_gets_no_spare_and_no_view() {
    let machine = Machine::start().await;
    let id = machine.run_web_once().await;
    let token = &machine.web_token;
    delete_token(&machine.server, token).await;
    machine.agent.catch_up().await;
    machine.agent.cut_off().await;

    let reply = machine.ask_for_spare(token, &id).await;
    reply.assert_status_and_body(504, "no answer");
    let mut feed = RawFeed::connect(machine.agent.api.address(), token).await;
    let topic = json!({"MeshInstances": service_key("db")});
    let events = feed.subscribe(1, topic).await;
    assert_eq!((events.len(), failures(&events).len()), (1, 1));
    assert!(machine.start_web(token).await.is_err());
}

async fn assert_first_calls_work_during_an_outage(machine: Machine) {
    let web = machine.start_web(&machine.web_token).await.unwrap();
    let redirect =
        json!({"Kind": "service-resolver", "Name": "alias", "Redirect": {"Service": "db"}});
    configure(&machine.server.cluster, [redirect]).await;
    machine.agent.catch_up().await;
    machine.agent.cut_off().await;
    for upstream in ["db", "alias"] {
        let mut stream = with_timeout(web.connect(upstream)).await.unwrap();
        assert!(echoes(&mut stream).await);
    }

    // What the agent filled in from its own view follows the server again afterwards.
    let endpoints = web.resolve("alias").await;
    echo_service(&machine.server.cluster, "db").await;
    machine.agent.tap.link.forward_to(machine.server.address());
    wait_for_value(endpoints, |endpoints| endpoints.len() == 2).await;
}

#[tokio::test]
async fn an_upstream_can_first_be_called_during_an_outage_if_the_agent_has_the_documented_rules() {
    assert_first_calls_work_during_an_outage(Machine::start().await).await;
}

#[tokio::test]
async fn an_upstream_can_first_be_called_during_an_outage_if_the_agent_may_read_every_entry() {
    let rules = format!(r#"{READS_SERVICES}  mesh = "read""#);
    assert_first_calls_work_during_an_outage(Machine::with_agent_rules(&rules).await).await;
}
