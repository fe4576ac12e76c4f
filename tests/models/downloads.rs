//! The examples' downloader, against a server of the test's own.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::thread;

use example_models::hub::download;
use test_support::pretrained::OrFail;
use test_support::{Outcome, Suite, tests};

const WHOLE: &str = "HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\nweights";

pub fn register(suite: &mut Suite) {
    tests!(suite; a_failed_download_leaves_no_file_and_the_next_try_succeeds);
}

/// The address of a server that answers one request with `response`.
fn serve_once(response: &'static str) -> Outcome<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("http://{}/model.safetensors", listener.local_addr()?);
    thread::spawn(move || {
        let (mut stream, _) = listener.accept()?;
        let mut request = BufReader::new(&stream).lines().map_while(Result::ok);
        request.find(String::is_empty);
        stream.write_all(response.as_bytes())
    });
    Ok(url)
}

fn a_failed_download_leaves_no_file_and_the_next_try_succeeds() -> Outcome {
    for response in [
        "HTTP/1.1 404 Not Found\r\nContent-Length: 2\r\n\r\nno",
        "HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nmore than seven bytes, and cut short",
        "HTTP/1.1 200 OK\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\n<html>",
    ] {
        let cache = tempfile::tempdir()?;
        let folder = cache.path().join("owner/name");
        let path = folder.join("model.safetensors");
        let outcome = download(&serve_once(response)?, &path);
        assert!(outcome.is_err() && !path.exists(), "{response}");

        download(&serve_once(WHOLE)?, &path).or_fail()?;
        assert_eq!(fs::read_to_string(&path)?, "weights");
        assert_eq!(fs::read_dir(&folder)?.count(), 1);
    }
    Ok(())
}
