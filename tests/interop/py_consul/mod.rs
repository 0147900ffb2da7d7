//! Runs the py-consul client, first against Consul and then against our server. The assertions are
//! in `tour.py`.

use crate::{
    host::Host,
    process::{installed_path, run},
};

#[tokio::test]
#[ignore = "needs Consul and py-consul; run scripts/interop"]
async fn py_consul_works_as_on_consul() {
    for (host, name) in Host::both_with_acls()
        .await
        .iter()
        .zip(["Consul", "our server"])
    {
        host.write_file("tour.py", include_str!("tour.py"));
        let output = run(host.client(installed_path("MESHPACT_PY_CONSUL"), "-E tour.py")).await;
        assert_eq!(
            output.unwrap_or_else(|error| panic!("on {name}: {error}")),
            "done"
        );
    }
}
