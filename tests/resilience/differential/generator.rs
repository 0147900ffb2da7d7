//! Generates requests and responses that are legal, or that common servers and clients tolerate.

use fastrand::Rng;

const METHODS: &[&str] = &[
    "GET", "GET", "POST", "POST", "PUT", "DELETE", "PATCH", "HEAD", "OPTIONS", "TRACE", "PROPFIND",
    "M-SEARCH", "purge",
];
const SEGMENTS: &[&str] = &[
    "a",
    "Orders",
    "v1.2",
    "",
    "a%20b",
    "%C3%A9",
    "é",
    "%7Euser",
    "x;y=1",
    "a:b@c",
    "!$&'()*+,=",
    "a%2Fb",
    "[1]",
    "{id}",
    "a|b",
    "\"q\"",
    "^",
    "...",
    ".",
    "~",
];
const QUERIES: &[&str] = &[
    "",
    "",
    "?",
    "?a=1&a=2",
    "?q=a+b%26c",
    "?next=/../x?y",
    "?f[0]={a:1}",
    "?a|b^`",
    "?é=%zz",
    "?\\",
];
const HOSTS: &[&str] = &[
    "api",
    "API.Example.COM",
    "api:8080",
    "api:",
    "api.",
    "my_api",
    "127.0.0.1:1",
    "[::1]:80",
    "",
];
const HEADER_NAMES: &[&str] = &[
    "Accept",
    "accept-language",
    "USER-AGENT",
    "SOAPAction",
    "X-Request-ID",
    "x_under_score",
    "X-!#$%&'*+.^_`|~",
    "1",
    "ETag",
    "WWW-Authenticate",
    "Authorization",
    "Cookie",
    "Set-Cookie",
    "Content-Type",
    "Content-Encoding",
    "Range",
    "Via",
    "X-Forwarded-For",
    "Location",
    "Server",
];
const HEADER_VALUES: &[&[u8]] = &[
    b"",
    b"plain",
    b"a, b,c",
    b"a=1; b=\"2\"",
    b"in\tner  space",
    b"caf\xc3\xa9",
    b"latin\xe9\xff",
    b"a:b::c",
    b"\\\"",
    b"%00",
];
const STATUSES: &[&str] = &[
    "200 OK",
    "200 OK",
    "200 Fine by me",
    "200 ",
    "200",
    "201 Created",
    "204 No Content",
    "205 Reset Content",
    "206 Partial Content",
    "299 Odd",
    "301 Moved Permanently",
    "304 Not Modified",
    "400 Bad Request",
    "404 not found",
    "418 Caf\u{e9}",
    "429 Too Many Requests",
    "500 Internal Server Error",
    "503 Busy",
    "999 Request denied",
];
const BODY_SIZES: &[usize] = &[0, 1, 5, 100, 5000, 16_384, 70_000, 200_000];

/// One request, and the response that the application gives to it.
pub struct Exchange {
    pub method: &'static str,
    pub is_http_10: bool,
    pub request: Vec<u8>,
    /// The most bytes that the client writes at once.
    pub write_size: usize,
    pub client_half_closes: bool,
    pub response: Vec<u8>,
    pub application_closes: bool,
    /// The cause for which a proxy is documented to refuse the exchange, if there is one.
    pub refusal: Option<&'static str>,
}

/// Writes one message.
struct Writer {
    rng: Rng,
    bytes: Vec<u8>,
    line_end: &'static str,
}

impl Exchange {
    pub fn generate(seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mut exchange = Self {
            method: rng.choice(METHODS).unwrap(),
            is_http_10: rng.u8(..8) == 0,
            request: Vec::new(),
            write_size: rng.choice([997, usize::MAX, usize::MAX]).unwrap(),
            client_half_closes: rng.u8(..8) == 0,
            response: Vec::new(),
            application_closes: false,
            refusal: None,
        };
        exchange.write_request(Writer::new(&mut rng), seed);
        exchange.write_response(Writer::new(&mut rng));
        exchange
    }

    fn write_request(&mut self, mut out: Writer, seed: u64) {
        let host = out.pick(HOSTS);
        let mut target: String = (0..out.rng.u8(1..4))
            .map(|_| format!("/{}", out.pick(SEGMENTS)))
            .collect();
        target += out.pick(QUERIES);
        if out.chance(40) {
            target += out.pick(&["<b>", "?q=\"a\""]);
            self.refusal = Some("malformed_request");
        } else if self.method == "OPTIONS" && out.chance(3) {
            target = "*".into();
        } else if !host.is_empty() && out.chance(10) {
            target = format!("http://{host}{target}");
        }
        if out.chance(20) {
            out.line("");
        }
        let version = if self.is_http_10 { "1.0" } else { "1.1" };
        out.line(&format!("{} {target} HTTP/{version}", self.method));
        if !self.is_http_10 || out.chance(2) {
            let name = out.pick(&["Host", "host", "HOST"]);
            out.header(name, host.as_bytes());
        }
        out.header("X-Seed", seed.to_string().as_bytes());
        out.ordinary_headers();
        if out.chance(40) {
            let line = out.pick(&["X-Folded: a\r\n b", "X-Spaced : a"]);
            out.line(line);
            self.refusal = Some("malformed_request");
        }
        match out.rng.u8(..4) {
            0 => out.body_with_length(true),
            1 if !self.is_http_10 => out.chunked_body(true),
            _ => out.line(""),
        }
        self.request = out.bytes;
    }

    fn write_response(&mut self, mut out: Writer) {
        if !self.is_http_10 && out.chance(10) {
            let interim = out.pick(&[
                "100 Continue",
                "102 Processing",
                "103 Early Hints\r\nLink: </a>",
            ]);
            out.line(&format!("HTTP/1.1 {interim}"));
            out.line("");
        }
        let status = out.pick(STATUSES);
        let is_http_10 = out.chance(10);
        out.line(&format!(
            "HTTP/{} {status}",
            if is_http_10 { "1.0" } else { "1.1" }
        ));
        if out.chance(2) {
            out.header("Date", b"Sun, 06 Nov 1994 08:49:37 GMT");
        }
        out.ordinary_headers();
        if out.chance(10) {
            let line = out.pick(&["X-Folded: a\r\n b", "X-Spaced : a"]);
            out.line(line);
        }
        let has_body =
            self.method != "HEAD" && !status.starts_with("204") && !status.starts_with("304");
        self.application_closes = is_http_10;
        match out.rng.u8(..40) {
            0 if has_body && !is_http_10 => {
                out.header("Transfer-Encoding", b"gzip");
                out.chunked_body(true);
                self.refusal.get_or_insert("invalid_response");
            }
            1 if has_body && !is_http_10 => {
                out.header("Content-Length", b"3");
                out.chunked_body(true);
            }
            ..15 if !is_http_10 => out.chunked_body(has_body),
            ..32 => out.body_with_length(has_body),
            _ => {
                out.header("Connection", b"close");
                out.line("");
                let body = out.random_body();
                out.bytes.extend(body.iter().filter(|_| has_body));
                self.application_closes = true;
            }
        }
        self.response = out.bytes;
    }
}

impl Writer {
    fn new(rng: &mut Rng) -> Self {
        Self {
            line_end: if rng.u8(..10) == 0 { "\n" } else { "\r\n" },
            rng: rng.fork(),
            bytes: Vec::new(),
        }
    }

    fn chance(&mut self, one_in: u8) -> bool {
        self.rng.u8(..one_in) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *self.rng.choice(choices).unwrap()
    }

    fn line(&mut self, text: &str) {
        self.bytes.extend([text, self.line_end].concat().bytes());
    }

    fn header(&mut self, name: &str, value: &[u8]) {
        let before = self.pick(&[" ", " ", " ", "", " \t "]);
        let after = self.pick(&["", "", "", " "]);
        self.bytes
            .extend([name.as_bytes(), b":", before.as_bytes(), value].concat());
        self.line(after);
    }

    fn ordinary_headers(&mut self) {
        for _ in 0..self.rng.u8(..8) {
            let name = self.pick(HEADER_NAMES);
            let value = self.pick(HEADER_VALUES);
            self.header(name, value);
        }
        match self.rng.u8(..30) {
            0 => self.header("X-Long", &[b'v'; 20_000]),
            1 => (0..300).for_each(|number| self.header(&format!("X-Many-{number}"), b"v")),
            2 => {
                self.header("Connection", b"keep-alive, X-Named-By-Connection");
                self.header("X-Named-By-Connection", b"1");
                self.header("Keep-Alive", b"timeout=60");
            }
            3 => self.header("TE", b"trailers"),
            4 => self.header("Proxy-Connection", b"keep-alive"),
            _ => {}
        }
    }

    fn random_body(&mut self) -> Vec<u8> {
        let mut body = vec![0; self.pick(BODY_SIZES)];
        self.rng.fill(&mut body);
        body
    }

    /// Ends the head with a `Content-Length`, and adds the body if `is_sent`.
    fn body_with_length(&mut self, is_sent: bool) {
        let body = self.random_body();
        let length = format!(
            "{}{}",
            self.pick(&["", "", "", "00", "00000000000000000000"]),
            body.len()
        );
        for _ in 0..self.pick(&[1, 1, 1, 1, 2]) {
            self.header("Content-Length", length.as_bytes());
        }
        self.line("");
        self.bytes.extend(body.iter().filter(|_| is_sent));
    }

    /// Ends the head with a `Transfer-Encoding`, and adds the body if `is_sent`.
    fn chunked_body(&mut self, is_sent: bool) {
        let coding = self.pick(&["chunked", "chunked", "Chunked"]);
        self.header("Transfer-Encoding", coding.as_bytes());
        if self.chance(4) {
            self.header("Trailer", b"X-Checksum");
        }
        self.line("");
        if !is_sent {
            return;
        }
        self.line_end = "\r\n";
        let body = self.random_body();
        for chunk in body.chunks(self.pick(&[300, 4096, 100_000])) {
            let extension = self.pick(&["", "", "", "", " ", ";a=1"]);
            self.line(&format!("{:03X}{extension}", chunk.len()));
            self.bytes.extend(chunk);
            self.line("");
        }
        self.line("0");
        for _ in 0..self.pick(&[0, 0, 1, 3]) {
            let name = self.pick(&["X-Checksum", "server-timing"]);
            let value = self.pick(HEADER_VALUES);
            self.header(name, value);
        }
        self.line("");
    }
}
