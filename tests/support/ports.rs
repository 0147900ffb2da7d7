//! Ports for programs that must be told theirs before they start.

use std::{
    net::{Ipv4Addr, UdpSocket},
    sync::Mutex,
};

use tokio::net::TcpSocket;

/// A loopback port that stays free until a program binds it, and while that restarts. It is below those
/// that the system hands out, and other tests, in any process, pass it over because we hold a UDP port
/// that stands for it.
pub fn free_port() -> u16 {
    static RESERVATIONS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    loop {
        let port = fastrand::u16(10_000..15_000);
        // It never listens, so the copy that a child forked meanwhile holds is in nobody's way.
        let probe = TcpSocket::new_v4().unwrap();
        probe.set_reuseaddr(true).unwrap();
        if let Ok(reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port + 5000))
            && probe.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
            && UdpSocket::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
        {
            RESERVATIONS.lock().unwrap().push(reservation);
            return port;
        }
    }
}
