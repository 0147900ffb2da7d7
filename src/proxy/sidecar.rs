//! The sidecar: a workload with local listeners, following its registration.

use std::{collections::HashMap, fmt, sync::Arc, time::Duration};

use tokio::{net::TcpListener, task::JoinSet};

use super::relay;
use crate::{
    base::{
        admission,
        capacity::Capacity,
        error::{Quoted, Result, ResultExt, ensure, error},
        lifecycle::Phase,
        watch::{Publisher, Watch},
    },
    mesh::Mesh,
    model::{HostPort, Instance, Node, Service, ServiceKey, address::Reach, target::Target},
    net,
    workload::{Listener, Workload},
};

/// How often a port that could not be bound is tried again.
const RETRY: Duration = Duration::from_secs(2);

/// Puts an application that knows nothing of the mesh into it. It runs until it is dropped.
///
/// It accepts mTLS on the proxy's registered port and passes allowed connections on to the local
/// service, and it offers each upstream on a local port. It relays bytes, so a caller whose intention
/// depends on the HTTP request is denied.
pub struct Sidecar {
    workload: Workload,
    ready: Watch<bool>,
    _follower: JoinSet<()>,
}

/// What a registration asks for.
#[derive(Clone, PartialEq)]
struct Plan {
    service: ServiceKey,
    /// `None` for a service that only makes calls.
    local_service: Option<HostPort>,
    ports: HashMap<HostPort, Port>,
}

#[derive(Clone, PartialEq)]
enum Port {
    Inbound,
    Upstream(Target),
}

/// The open listeners. Each reads the current plan for every connection, so that only a change of
/// address closes one.
struct Listeners {
    workload: Workload,
    plan: Publisher<Plan>,
    open: HashMap<(HostPort, bool), JoinSet<()>>,
}

impl Sidecar {
    /// Starts the proxy that `registration` describes, and fails if any of its ports cannot be bound.
    ///
    /// Later changes open and close listeners and leave open connections alone. One that is invalid, or
    /// the registration's removal, is logged, and the proxy goes on as it was.
    pub async fn start(mesh: &Mesh, mut registration: Watch<Option<Service>>) -> Result<Self> {
        let plan = Plan::of(&*registration.wait_for(|_| true).await)?;
        let workload = mesh.workload(&plan.service).await?;
        let mut listeners =
            Listeners { workload: workload.clone(), plan: Publisher::new(plan), open: HashMap::new() };
        listeners.reconcile().await?;
        let bound = Publisher::new(true);
        let ready = workload.readiness().combine(&bound.watch(), |running, bound| *running && *bound);
        let mut follower = JoinSet::new();
        follower.spawn(async move {
            tokio::select! {
                () = listeners.workload.lifecycle().reached(Phase::Stopped) => {}
                () = listeners.follow(registration, &bound) => {}
            }
        });
        Ok(Self { workload, ready, _follower: follower })
    }

    /// Whether every port is open and it is not draining, for an [`Admin`](crate::Admin) port.
    pub fn readiness(&self) -> Watch<bool> {
        self.ready.clone()
    }

    /// Stops accepting from the mesh, lets open connections finish for up to `deadline`, and then closes
    /// the rest. Upstreams stay open until then, since the application may need them to finish.
    pub async fn shutdown(&self, deadline: Duration) {
        self.workload.shutdown(deadline).await;
    }
}

impl Plan {
    fn of(registration: &Option<Service>) -> Result<Self> {
        let service =
            registration.as_ref().ok_or_else(|| error!(NotFound, "the sidecar is not registered"))?;
        let not_a_proxy = || error!(Invalid, "{} is not a connect-proxy", Quoted(&service.id));
        let proxy = service.proxy.as_deref().ok_or_else(not_a_proxy)?;
        proxy.validate().at("Proxy")?;
        let mut ports =
            HashMap::from([(proxy.bind_address(&service.address, service.port).at("Proxy")?, Port::Inbound)]);
        for upstream in &proxy.upstreams {
            let address = upstream.bind_address()?;
            let clash = ports.insert(address.clone(), Port::Upstream(upstream.target(&service.namespace)));
            ensure!(clash.is_none(), Invalid.at("Proxy.Upstreams"), "{address} is the sidecar's own address");
        }
        let name = proxy.destination_service_name.clone().ok_or_else(not_a_proxy)?;
        Ok(Self { service: service.key().sibling(name), local_service: proxy.local_service()?, ports })
    }
}

impl Listeners {
    async fn follow(&mut self, mut registration: Watch<Option<Service>>, bound: &Publisher<bool>) {
        let mut complete = true;
        loop {
            tokio::select! {
                changed = registration.changed() => {
                    if let Err(error) = self.adopt(&changed) {
                        tracing::warn!(%error, "going on with the earlier registration");
                    }
                }
                () = tokio::time::sleep(RETRY), if !complete => {}
            }
            complete = self
                .reconcile()
                .await
                .inspect_err(|error| tracing::warn!(%error, "a port is not open"))
                .is_ok();
            bound.publish(complete);
        }
    }

    fn adopt(&self, registration: &Option<Service>) -> Result<()> {
        let (plan, held) = (Plan::of(registration)?, self.plan.watch().get());
        ensure!(
            plan.service == held.service,
            Conflict,
            "it is now for {}; restart the sidecar to change its identity",
            plan.service
        );
        self.plan.publish(plan);
        Ok(())
    }

    /// Opens what it can, and reports one of the ports that it cannot.
    async fn reconcile(&mut self) -> Result<()> {
        let plan = self.plan.watch().get();
        let wanted: Vec<_> =
            plan.ports.iter().map(|(address, port)| (address.clone(), *port == Port::Inbound)).collect();
        // Closed first and waited for, because a new listener may want the same port.
        for (_, mut task) in self.open.extract_if(|key, _| !wanted.contains(key)).collect::<Vec<_>>() {
            task.shutdown().await;
        }
        let mut outcome = Ok(());
        for key in wanted {
            if !self.open.contains_key(&key) {
                match self.listen(&key.0, key.1).await {
                    Ok(task) => _ = self.open.insert(key, task),
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome
    }

    async fn listen(&self, address: &HostPort, inbound: bool) -> Result<JoinSet<()>> {
        let (socket, _) = admission::bind((address.host(), address.port())).await?;
        let (workload, plan, mut task) = (self.workload.clone(), self.plan.watch(), JoinSet::new());
        if inbound {
            let instance =
                Instance::on_node(Node::default(), Service::new(plan.get().service.name.clone())).key();
            task.spawn(serve_inbound(workload.listen_unregistered(socket, instance)?, workload, plan));
        } else {
            task.spawn(serve_upstream(socket, address.clone(), workload, plan));
        }
        tracing::info!(%address, "listening for {}", if inbound { "the mesh" } else { "an upstream" });
        Ok(task)
    }
}

async fn serve_inbound(mut listener: Listener, workload: Workload, plan: Watch<Plan>) {
    let limits = Arc::new(workload.limits().clone());
    while let Ok(stream) = listener.accept().await {
        let (plan, limits) = (plan.get(), limits.clone());
        workload.lifecycle().spawn(async move {
            let Some(address) = &plan.local_service else {
                return tracing::warn!(caller = %stream.caller(), "this service has no port to pass a connection on to");
            };
            match Box::pin(net::dial(address, Reach::Local, limits.connect_timeout)).await {
                Ok(local) => _ = relay(stream, local, &limits).await,
                Err(error) => tracing::warn!(%error, "the local service is not answering"),
            }
        });
    }
}

async fn serve_upstream(socket: TcpListener, address: HostPort, workload: Workload, plan: Watch<Plan>) {
    let capacity = Capacity::new(workload.limits());
    loop {
        let (client, _) = admission::accept(&socket).await;
        let Ok(place) = capacity.take() else { continue };
        let Some(Port::Upstream(target)) = plan.peek().ports.get(&address).cloned() else { continue };
        let (caller, busy) = (workload.clone(), workload.lifecycle().busy());
        workload.lifecycle().spawn(async move {
            match Box::pin(caller.connect(target)).await {
                Ok(upstream) => _ = relay(client, upstream, caller.limits()).await,
                Err(error) => tracing::warn!(%error, "an upstream cannot be reached"),
            }
            drop((busy, place));
        });
    }
}

impl fmt::Debug for Sidecar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Sidecar").field(self.workload.id()).finish()
    }
}
