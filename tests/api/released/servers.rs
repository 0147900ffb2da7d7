//! Pins the public API of `Server` and of its client, `Remote`.

use std::{
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use meshpact::{
    acl::{self, AclHandle, Link, Role, ServiceIdentity},
    model::*,
    parts::{Dns, MemoryStore},
    *,
};
use serde::{Serialize, de::DeserializeOwned};

use super::{Shared, implements, spawnable};

implements!([Shared + Clone] Remote, RemoteBuilder, KvHandle, KvEntry, Archive, AclHandle, SnapshotsHandle, Progress);
implements!([Eq] KvEntry);
implements!([Shared] Server, ServerBuilder);
implements!([Shared + Clone + Default + PartialEq + Serialize + DeserializeOwned] acl::Policy, acl::Token, Role, Link, ServiceIdentity);
implements!([acl::Record] acl::Policy, acl::Token, Role);
implements!([From<&'static str>] Link, ServiceIdentity);

fn servers(cluster: Cluster, address: SocketAddr) {
    spawnable(async move {
        let [it, _]: [ServerBuilder; 2] = [
            Server::builder(&cluster),
            Server::agent(Remote::builder(), MemoryStore::new()),
        ];
        let it = it
            .node_name("a")
            .node_address("a")
            .dns_port(address)
            .acl()
            .insecure_without_acl()
            .acl_reset(1u64);
        let it = it
            .tls("cert", "key")
            .client_ca("ca")
            .allow_host("a")
            .insecure_allow_remote()
            .load(Files::default());
        let it: Server = it.bind(address).await?;
        let _: (Metrics, SocketAddr, Option<SocketAddr>, ()) = (
            it.metrics(),
            it.local_addr(),
            it.dns_addr(),
            it.shutdown(Duration::ZERO).await,
        );
        Ok(())
    });
}

fn remotes(dns: impl Dns, definition: ServiceDefinition) {
    spawnable(async move {
        let it: RemoteBuilder = Remote::builder()
            .env()
            .address("host:1")
            .token("a")
            .token_file("a")
            .ca_file("a");
        let it = it
            .client_certificate("cert", "key")
            .partition("a")
            .retries(1u32)
            .dns(dns)
            .limits(Limits::default());
        let [it, _]: [Remote; 2] = [it.connect().await?, Remote::from_env().await?];
        let _: (&Mesh, KvHandle, AclHandle, Watch<Option<Service>>) =
            (&it, it.kv(), it.acl(), it.sidecar_for("id").await?);
        let _: [(); 2] = [
            it.register_service(&definition).await?,
            it.deregister_service("id").await?,
        ];
        let progress = |it: Progress| _ = (it.bytes + 1u64, it.total_bytes == Some(1u64));
        let it: SnapshotsHandle = it.snapshots().allow_stale().on_progress(progress);
        let [archive, _]: [Archive; 2] = [it.save().await?, Archive::from_bytes(vec![])?];
        let _: (&[u8], u64, usize) = (archive.as_bytes(), archive.index(), Archive::MAX_BYTES);
        it.restore(&archive).await
    });
}

fn keys(it: KvHandle, entry: KvEntry) {
    spawnable(async move {
        let _: (Option<KvEntry>, Watch<Option<KvEntry>>, Vec<KvEntry>) = (
            it.get("a").await?,
            it.watch("a").await?,
            it.list("a").await?,
        );
        let _: [(); 4] = [
            it.put("a", "b").await?,
            it.put_if("a", 1u64, vec![]).await?,
            it.delete("a").await?,
            it.delete_prefix("a").await?,
        ];
        let _: (&str, &[u8], u64) = (entry.key(), entry.value(), entry.revision());
        Ok(())
    });
}

fn acls(handle: AclHandle, link: Link, identity: ServiceIdentity) {
    spawnable(async move {
        let _: (Vec<Role>, ()) = (
            handle.list().await?,
            handle.set_default_token("secret").await?,
        );
        let _: () = handle.set_dns_token("secret").await?;
        let it: acl::Policy = handle.read("name").await?;
        let _: (acl::Policy, ()) = (handle.write(&it).await?, handle.delete(&it).await?);
        let _: [String; 7] = [
            it.id,
            it.name,
            it.description,
            it.rules,
            link.id,
            link.name,
            identity.service_name,
        ];
        let it: Role = handle.read("name").await?;
        let _: ([String; 3], Vec<Link>, Vec<ServiceIdentity>) = (
            [it.id, it.name, it.description],
            it.policies,
            it.service_identities,
        );
        let [it, _]: [acl::Token; 2] = [handle.bootstrap().await?, handle.own_token().await?];
        let _: (Option<&str>, Option<SystemTime>, Option<Period>) =
            (it.secret(), it.expires_at(), it.expires_in);
        let _: ([String; 2], [Vec<Link>; 2], Vec<ServiceIdentity>) = (
            [it.accessor_id, it.description],
            [it.policies, it.roles],
            it.service_identities,
        );
        Ok(())
    });
}
