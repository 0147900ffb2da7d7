//! Port reservation, for programs that need their port number before they start.

use std::{
    net::{Ipv4Addr, UdpSocket},
    sync::Mutex,
};

use tokio::net::TcpSocket;

/// Reserves a loopback port until this process exits, so the port stays free before a program binds
/// it and while the program restarts.
///
/// The port is below the ephemeral range, so the kernel does not assign it to another socket. The
/// reservation is a UDP socket bound to `port + 5000`: other callers of this function, in any
/// process, fail to bind that socket and pick another port.
pub fn free_port() -> u16 {
    static RESERVATIONS: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    loop {
        let port = fastrand::u16(10_000..15_000);
        // The probe never listens. If another thread forks meanwhile, the child's inherited copy of
        // the socket therefore does not stop anyone from binding the port.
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
