//! Downloads, from a mock of the Hub on the loopback interface.

use crate::sandbox::{SMALL_RESNET, Sandbox};
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Serves the files of one directory for every model id, and logs each request's method and file name.
struct MockHub {
    endpoint: String,
    requests: Arc<Mutex<Vec<String>>>,
}

impl MockHub {
    fn start(directory: PathBuf) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = Self {
            endpoint: format!("http://{}", listener.local_addr().unwrap()),
            requests: Arc::default(),
        };
        let requests = hub.requests.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming() {
                let (directory, requests) = (directory.clone(), requests.clone());
                std::thread::spawn(move || serve_request(stream.unwrap(), &directory, &requests));
            }
        });
        hub
    }

    /// Returns a command that prints the recipe that would fine-tune the model.
    fn build_command(&self, sandbox: &Sandbox, cache_name: &str) -> Command {
        let mut command =
            sandbox.build_command("inspect --toml --data data --weights example/model");
        command.env("HF_ENDPOINT", &self.endpoint).env("NO_PROXY", "127.0.0.1");
        command.env("HF_HOME", sandbox.resolve_path("home")).env_remove("HF_TOKEN");
        command.env("HF_HUB_CACHE", sandbox.resolve_path(cache_name)).stdout(Stdio::piped());
        command
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn serve_request(mut stream: TcpStream, directory: &Path, requests: &Mutex<Vec<String>>) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap);
    let header_lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let request_fields: Vec<_> = header_lines[0].split(' ').collect();
    let (method, name) = (request_fields[0], request_fields[1].rsplit('/').next().unwrap());
    requests.lock().unwrap().push(format!("{method} {name}"));
    let (status, body) =
        std::fs::read(directory.join(name)).map_or((404, Vec::new()), |body| (200, body));
    let (commit, length) = ("0".repeat(40), body.len());
    let headers = format!(
        "ETag: \"{name}\"\r\nX-Repo-Commit: {commit}\r\nContent-Length: {length}\r\nConnection: close"
    );
    write!(stream, "HTTP/1.1 {status} Status\r\n{headers}\r\n\r\n").unwrap();
    if method == "GET" {
        // Longer than the ten seconds for which hf-hub waits for its cache's lock.
        let is_slow = name == "model.safetensors" && directory.join("slow").exists();
        std::thread::sleep(Duration::from_secs(if is_slow { 12 } else { 0 }));
        stream.write_all(&body).unwrap();
    }
}

#[test]
fn concurrent_processes_download_each_file_once() {
    let sandbox = Sandbox::with_fixtures();
    sandbox.run_for_json(&format!("{SMALL_RESNET} --data data --out run"));
    sandbox.run_for_json("export --weights run --out model");
    sandbox.write("model/slow", "");
    let hub = MockHub::start(sandbox.resolve_path("model"));
    for child in [(); 3].map(|()| hub.build_command(&sandbox, "cache").spawn().unwrap()) {
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success()
                && String::from_utf8(output.stdout).unwrap().contains("short_side = 64")
        );
    }
    let mut downloads = hub.take_requests();
    downloads.retain(|request| request.starts_with("GET"));
    assert_eq!(
        downloads,
        ["GET config.json", "GET preprocessor_config.json", "GET model.safetensors"]
    );

    // A repository without the optional file loads, and the second load needs no request.
    for name in ["model/slow", "model/preprocessor_config.json"] {
        std::fs::remove_file(sandbox.resolve_path(name)).unwrap();
    }
    for is_cached in [false, true] {
        assert!(hub.build_command(&sandbox, "second-cache").output().unwrap().status.success());
        assert_eq!(hub.take_requests().is_empty(), is_cached);
    }
}
