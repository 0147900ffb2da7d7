//! Pins the public API of `Cluster`, its handles and the types that they use.

use std::{
    collections::BTreeMap,
    fmt::Display,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, SystemTime},
};

use meshpact::{model::*, parts::*, *};
use serde::{Serialize, de::DeserializeOwned};
use tokio::net::TcpStream;

use super::{Shared, implements, spawnable};

implements!([Shared + Clone] Cluster, Mesh, CatalogHandle, ConfigHandle, ExportsHandle, IntentionsHandle, PeeringsHandle,
    Query, Source, Consumer, Token, TokenRequest, EstablishRequest, IntentionCase, Watch<u8>);
implements!([Shared] ClusterBuilder);
implements!([Shared + Clone + Default] Files, Limits);
implements!([Shared + Clone + Display] Verdict, Metrics, Plan, Diagnosis);
implements!([Shared + Clone + Serialize] Plan, Effect, Diagnosis, Step, Remedy, Edge, Figures, Peering);
implements!([Serialize + DeserializeOwned] Peering, Edge, Figures, Rotation, PeeringState, Observer);
implements!([Display] PeeringState);
implements!([Ord + std::hash::Hash] Observer);
implements!([PartialEq] Peering);
implements!([Shared + Copy + Eq] ErrorKind, Finding, Observer, PeeringState, Rotation);
implements!([Shared + Clone + PartialEq + std::error::Error + Into<std::io::Error>] Error);
implements!([Shared + Clone + Eq + std::hash::Hash + From<&'static str> + From<&'static String> + From<&'static ServiceKey> + From<&'static Target>] Target);
implements!([Display + From<String> + From<&'static ServiceName>] Target);
implements!([From<String> + From<&'static String> + From<&'static ServiceName> + From<&'static ServiceKey> + From<&'static Source>] Source);

fn variants() {
    use ErrorKind::*;
    use PeeringState::*;

    _ = [
        Invalid,
        TooLarge,
        NotFound,
        Conflict,
        Denied,
        Untrusted,
        Unsupported,
        Unavailable,
        TimedOut,
        Internal,
    ];
    _ = [Pending, Establishing, Active, Failing, Deleting, Terminated];
    _ = (
        [Finding::Ok, Finding::Broken, Finding::Unknown],
        [Rotation::NewKey, Rotation::SameKey, Rotation::RetireOld],
    );
    _ = [Observer::Source, Observer::Gateway, Observer::Destination];
}

fn values(it: Limits, mut files: Files) -> Result<()> {
    let _: [Duration; 5] = [
        it.connect_timeout,
        it.handshake_timeout,
        it.response_timeout,
        it.idle_timeout,
        it.half_close_timeout,
    ];
    let _: [usize; 4] = [
        it.max_handshakes,
        it.max_connections,
        it.max_import_bytes,
        it.max_edges,
    ];
    let _: [usize; 3] = [
        it.max_upstreams,
        it.max_request_bytes,
        it.max_waiting_queries,
    ];
    let error: Error = Error::new(ErrorKind::Invalid, format_args!("cause"));
    let _: (ErrorKind, Option<&str>) = (error.kind(), error.field());
    let _: Option<&'static str> = error.setting();
    let _: Target = Target::peer("east", "db")
        .namespace("team")
        .partition("retail");
    let _: [Source; 2] = [
        Source::peer("east", "db")
            .namespace("team")
            .partition("retail"),
        "db".into(),
    ];
    let _: [Consumer; 3] = [
        Consumer::peer("a"),
        Consumer::partition("a"),
        Consumer::sameness_group("a"),
    ];
    let _: (Files, (), ()) = (
        Files::open("path")?,
        files.add("path")?,
        files.read("name", std::io::empty())?,
    );
    let _: (Vec<ConfigEntry>, Vec<ServiceDefinition>) =
        (files.config_entries()?, files.services()?);
    let cases: Vec<IntentionCase> = files.intention_cases()?;
    let _: (&str, ()) = (cases[0].name(), cases[0].run()?);
    Ok(())
}

fn watches(mut watch: Watch<u8>) {
    spawnable(async move {
        let _: [Arc<u8>; 3] = [
            watch.get(),
            watch.changed().await,
            watch.wait_for(|it: &u8| *it > 0).await,
        ];
        let _: [Watch<bool>; 2] = [
            watch.map(|it: &u8| *it > 0),
            watch.combine(&Watch::fixed(()), |_: &u8, (): &()| true),
        ];
        let _: Option<Duration> = watch.stale_for();
        Ok(())
    });
}

fn clusters(address: SocketAddr, time: Duration, socket: TcpStream) {
    spawnable(async move {
        let builder: ClusterBuilder = Cluster::builder("east")
            .peering_port(address)
            .without_peering_port()
            .advertise("host:1");
        let builder = builder
            .gateway(address)
            .gateway_wan_address("host:1")
            .default_policy(Action::Allow);
        let it: Cluster = builder
            .expire_imports_after(time)
            .limits(Limits::default())
            .start()
            .await?;
        let _: ([Option<SocketAddr>; 2], bool, Metrics) = (
            [it.peering_addr(), it.gateway_addr()],
            it.is_leader(),
            it.metrics(),
        );
        let _: (&Mesh, &Datacenter, Mesh, &dyn Identity) =
            (&it, it.datacenter(), it.partition("retail")?, it.identity());
        let _: (CatalogHandle, ConfigHandle, ExportsHandle) =
            (it.catalog(), it.config(), it.exports());
        let _: (IntentionsHandle, PeeringsHandle) = (it.intentions(), it.peerings());
        let _: [(); 3] = [
            it.serve_peering(socket).await?,
            it.shutdown(time).await,
            it.abort_start(time).await,
        ];
        Ok(())
    });
}

fn catalog(it: CatalogHandle, instance: Instance, check: Check) {
    spawnable(async move {
        let key: InstanceKey = it.register(instance).await?;
        let _: [(); 3] = [
            it.set_health(&key, Health::Passing).await?,
            it.set_check(&key, check).await?,
            it.deregister(&key).await?,
        ];
        let _: [Watch<Vec<Arc<Instance>>>; 2] = [
            it.instances("db").await?,
            it.instances(Query::new("db").tag("a").healthy().mesh())
                .await?,
        ];
        let _: [Watch<Vec<ServiceKey>>; 2] =
            [it.services().await?, it.imported_services("east").await?];
        Ok(())
    });
}

fn config(it: ConfigHandle, key: ConfigKey, entry: ConfigEntry, change: ConfigChange) {
    spawnable(async move {
        let _: [(); 4] = [
            it.write(entry).await?,
            it.load("path").await?,
            it.delete(key.clone()).await?,
            it.apply([change.clone()]).await?,
        ];
        let _: (Watch<Option<ConfigEntry>>, Watch<Vec<ConfigEntry>>) =
            (it.get(key).await?, it.list(ConfigKind::Mesh).await?);
        let plan: Plan = it.plan(vec![change]).await?;
        let effects: &[Effect] = plan.effects();
        let _: (&str, String) = (effects[0].kind(), effects[0].to_string());
        Ok(())
    });
}

fn access(mesh: Mesh, source: Source, target: Target, consumer: Consumer) {
    spawnable(async move {
        let (exports, it) = (mesh.exports(), mesh.intentions());
        let _: ((), bool) = (
            exports.add("db", consumer.clone()).await?,
            exports.remove(&target, consumer).await?,
        );
        let _: ((), (), bool) = (
            it.allow("web", "db").await?,
            it.deny(source, target).await?,
            it.remove("web", "db").await?,
        );
        let _: (Watch<ExportSet>, Watch<Policy>) = (exports.watch().await?, it.policy("db").await?);
        let verdict: Verdict = it.check("web", "db").await?;
        let [why, _]: [Diagnosis; 2] = [
            mesh.why("web", "db").await?,
            mesh.why_across("west", "web", "db").await?,
        ];
        let _: (bool, [&ServiceKey; 2], &[Step]) = (
            verdict.is_allowed(),
            [why.source(), why.destination()],
            why.steps(),
        );
        let step: &Step = why.broken().unwrap();
        let _: (&String, Finding, &String, &Vec<Remedy>) =
            (&step.name, step.finding, &step.text, &step.remedies);
        let _: (&Option<String>, &String) = (&step.remedies[0].peer, &step.remedies[0].command);
        Ok(())
    });
}

fn peerings(peerings: PeeringsHandle, peer: PeerName, time: Duration) {
    spawnable(async move {
        let it: TokenRequest = TokenRequest::new("west")
            .external_address("host:1")
            .expires_in(time);
        let _: (
            &String,
            &Vec<String>,
            Option<Duration>,
            &BTreeMap<String, String>,
        ) = (&it.peer, &it.external_addresses, it.expires_in, &it.meta);
        let [token, _]: [Token; 2] = [
            peerings.generate_token(it).await?,
            peerings.generate_token("west").await?,
        ];
        let _: (&str, usize, Token, Token) = (
            token.expose(),
            Token::MAX_BYTES,
            "".parse()?,
            Token::from_bytes(b"")?,
        );
        let it: EstablishRequest = EstablishRequest::new(peer.clone(), token.clone());
        let _: (&PeerName, &Token, &BTreeMap<String, String>) = (&it.peer, &it.token, &it.meta);
        let _: [(); 3] = [
            peerings.establish("east", &token).await?,
            peerings.establish_with(it).await?,
            peerings.delete("east").await?,
        ];
        let _: (
            Watch<Option<Peering>>,
            Watch<Vec<Peering>>,
            Watch<Vec<PeerBundle>>,
        ) = (
            peerings.get("east").await?,
            peerings.list().await?,
            peerings.bundles().await?,
        );

        let it: Peering = Peering::new(peer, PeeringState::Active);
        let _: (Option<Duration>, PeerName, [String; 2], PeeringState) = (
            it.data_age(),
            it.name,
            [it.id, it.remote_datacenter],
            it.state,
        );
        let _: (
            BTreeMap<String, String>,
            Vec<HostPort>,
            Arc<BTreeMap<String, String>>,
        ) = (it.meta, it.addresses, it.problems);
        let _: ([Arc<[String]>; 2], Option<String>) =
            ([it.imported_services, it.exported_services], it.last_error);
        let _: [Option<SystemTime>; 3] = [it.last_receive, it.last_heartbeat, it.last_send];
        Ok(())
    });
}

fn traffic(metrics: Metrics) {
    let edge: Edge = metrics.edges().remove(0);
    let (_, _, it): (Observer, [ServiceKey; 2], Figures) =
        (edge.observer, [edge.source, edge.destination], edge.figures);
    let _: [u64; 6] = [
        it.connections,
        it.requests,
        it.errors,
        it.denials,
        it.bytes_sent,
        it.bytes_received,
    ];
    let _: Option<Duration> = it.latency(0.5f64);
}
