//! Decides which account of the mesh's budget pays for a workload's HTTP/2 streams, buffers and
//! CPU time.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue};

use super::{Workload, caller::Caller, xfcc::parse_caller_id};
use crate::{
    dataplane::http::{server::AccountLookup, xfcc::FORWARDED_CLIENT_CERT},
    model::ServiceKey,
    runtime::{budget::Account, round_robin::IoPacer},
};

impl Workload {
    /// Returns the account of another service, which shares its group with the rest of its peer.
    pub(super) fn account_of(&self, caller: &ServiceKey) -> Arc<Account> {
        self.0.mesh.caller_budget().account(caller.scope(), caller)
    }

    /// Returns the account of this workload's own calls to `upstream`.
    pub(super) fn own_account(&self, upstream: &ServiceKey) -> Arc<Account> {
        self.0.mesh.own_budget().account(&self.0.service, upstream)
    }

    /// Returns the pacer for the reads and writes of a connection from `caller`.
    pub(super) fn io_pacer(&self, caller: &Caller) -> IoPacer {
        let cpu = &self.0.mesh.caller_budget().cpu;
        if caller.is_gateway() {
            // Each of a gateway's connections acts for another caller, so each is a group of its own.
            return cpu.io_pacer(fastrand::u64(..), ());
        }
        cpu.io_pacer(caller.key().scope(), caller.key())
    }

    /// Returns the accounts for the requests on a connection from `caller`. A gateway's requests are
    /// charged to the services that the gateway acts for.
    pub(super) fn accounts_for_connection(&self, caller: &Caller) -> AccountLookup {
        let workload = self.clone();
        let caller = caller.clone();
        // Consecutive requests nearly always have the same caller, so the last account is kept,
        // together with the header that named its owner.
        let mut last: Option<(Option<HeaderValue>, Arc<Account>)> = None;
        Box::new(move |headers| {
            let headers = headers.filter(|_| caller.is_gateway());
            let named_by = headers.and_then(|headers| headers.get(FORWARDED_CLIENT_CERT));
            if let Some((last_named_by, account)) = &last
                && last_named_by.as_ref() == named_by
            {
                return account.clone();
            }
            let forwarded = headers.and_then(|headers| workload.forwarded_by(&caller, headers));
            let account = workload.account_of(forwarded.as_ref().unwrap_or(&caller).key());
            last = Some((named_by.cloned(), account.clone()));
            account
        })
    }

    /// Returns the caller that `gateway` names in `headers`. Authorization refuses the request if
    /// there is none.
    fn forwarded_by(&self, gateway: &Caller, headers: &HeaderMap) -> Option<Caller> {
        let id = parse_caller_id(headers).ok()?;
        gateway
            .forwarded_caller(&id, &self.0.inbound.trust.peek())
            .ok()
    }
}
