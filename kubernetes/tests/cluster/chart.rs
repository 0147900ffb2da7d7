//! The chart's settings that the other tests do not install.

use crate::support::{in_sandbox, sh, try_sh};

#[test]
#[ignore = "needs Helm and root"]
fn gateways_that_dial_out_have_no_service() {
    in_sandbox(async {
        let render =
            "helm template kubernetes/chart --show-only templates/gateway.yaml --set image=none";
        for dials_out in [true, false] {
            let manifests = sh(format!("{render},gateway.dialOut={dials_out}")).await;
            assert_eq!(manifests.contains("- --dial-out\n"), dials_out);
            assert_eq!(manifests.contains("kind: Service\n"), !dials_out);
        }
        let with_both = try_sh(format!(
            "{render},gateway.dialOut=true,gateway.wanAddress=shop:443"
        ));
        assert!(with_both.await.unwrap_err().contains("must be empty"));
    });
}
