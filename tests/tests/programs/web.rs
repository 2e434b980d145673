//! nginx with workers, and curl.

use sdpx_tests::{Host, Pair, Process, wait_until};

use crate::support::{Content, MOST, sized};

/// Two workers, which give up root where they have it, and serve the host's private folder.
fn nginx(host: &Host, port: u16, http: &str, server: &str) -> Process {
    let (folder, log) = (host.private_dir(), host.dir().join(format!("{port}.log")));
    let log = log.display();
    let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path {folder}/{kind}-{port};"))
        .concat();
    let configuration = format!(
        "daemon off; worker_processes 2; pid {folder}/{port}.pid; error_log stderr notice;
         events {{}}
         http {{
             {temporary} access_log {log}; sendfile on; keepalive_requests 1000000; {http}
             server {{ root {folder}; {server} }}
         }}"
    );
    let configuration = host.write(&format!("{port}.conf"), configuration);
    let nginx = host
        .command("nginx")
        .words("-e stderr -c")
        .arg(configuration);
    let nginx = nginx.sdpx().spawn();
    nginx.wait_for_text("start worker processes");
    nginx
}

/// Stops nginx, which must not have lost a worker or a connection.
fn stop(nginx: Process) {
    let output = nginx.terminate().success();
    for trouble in ["[error]", "[crit]", "[alert]", "[emerg]"] {
        assert!(!output.stderr.contains(trouble), "{output}");
    }
}

/// One curl that fetches a file over and over, on one connection for as long as that lasts.
struct Downloads {
    curl: Process,
    digest: String,
    bytes: u64,
}

impl Downloads {
    fn start(pair: &Pair, content: &Content, curl_url: &str, times: u64) -> Self {
        let digest = content.digest_of_repeats(times);
        let script = format!("curl -sSf {curl_url}/content?[1-{times}] | md5sum");
        Self {
            curl: pair.client.shell(&script).sdpx().spawn(),
            digest,
            bytes: times * content.bytes,
        }
    }

    /// Returns how many bytes came, all of them right.
    fn finish(self) -> u64 {
        assert_eq!(self.curl.wait().success().stdout, self.digest);
        self.bytes
    }
}

fn stored_file(host: &Host) -> Content {
    let content = Content::new(host, 1);
    content.store(host);
    content
}

on_both_transports!(nginx_sendfile, #[ignore = "long: emulated"]);
fn nginx_sendfile(pair: &Pair) {
    let content = stored_file(&pair.server);
    let server = nginx(&pair.server, 8080, "", "listen 8080;");
    let meter = pair.meter();
    let url = format!("http://{}:8080", pair.server.address());
    let downloads = Downloads::start(pair, &content, &url, sized(pair, 512, 256));
    meter.assert_carried(downloads.finish(), MOST);
    stop(server);
}

on_both_transports!(nginx_proxy_reloads_under_load, #[ignore = "long: emulated"]);
/// The origin is on the client's host, so in the lab both legs cross the network.
fn nginx_proxy_reloads_under_load(pair: &Pair) {
    let content = stored_file(&pair.client);
    let origin = nginx(&pair.client, 8081, "", "listen 8081;");
    let upstream = format!(
        "upstream origin {{ server {}:8081; keepalive 8; keepalive_requests 1000000; }}",
        pair.client.address()
    );
    let location = "listen 8080; location / {
        proxy_pass http://origin; proxy_http_version 1.1; proxy_set_header Connection '';
        proxy_max_temp_file_size 0; proxy_buffers 8 64k; }";
    let proxy = nginx(&pair.server, 8080, &upstream, location);

    let meter = pair.meter();
    let (url, times) = (format!("http://{}:8080", pair.server.address()), 256);
    let clients = [(); 2].map(|()| Downloads::start(pair, &content, &url, times));
    let served = || {
        let log = std::fs::read_to_string(pair.server.dir().join("8080.log"));
        log.unwrap().lines().count() as u64
    };
    wait_until("the load is under way", || served() >= times / 4);
    proxy.signal("HUP");
    proxy.wait_for_text("gracefully shutting down");
    assert!(served() < 2 * times, "the load ended before the reload");
    let bytes: u64 = clients.map(Downloads::finish).iter().sum();
    meter.assert_carried(2 * bytes, MOST);
    stop(proxy);
    stop(origin);
}

on_both_transports!(curl_with_tls, #[ignore = "long: emulated"]);
fn curl_with_tls(pair: &Pair) {
    let content = stored_file(&pair.server);
    let (keys, to) = (pair.server.dir().display(), pair.server.address());
    Host::local().sh(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=test \
         -addext subjectAltName=IP:{to} -keyout {keys}/key.pem -out {keys}/certificate.pem"
    ));
    let tls = format!(
        "listen 8443 ssl; ssl_certificate {keys}/certificate.pem; ssl_certificate_key {keys}/key.pem;"
    );
    let server = nginx(&pair.server, 8443, "", &tls);
    let meter = pair.meter();
    let url = format!("--cacert {keys}/certificate.pem https://{to}:8443");
    let downloads = Downloads::start(pair, &content, &url, sized(pair, 256, 128));
    meter.assert_carried(downloads.finish(), MOST);
    stop(server);
}
