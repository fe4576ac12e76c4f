//! Tests where the examples' downloader finds and puts a model's files, against a mock of the Hugging Face hub.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use example_models::hub::Hub;
use tempfile::{TempDir, tempdir};
use test_support::pretrained::OrFail;
use test_support::{Outcome, Suite, tests};

const REPOSITORY: &str = "owner/name";
const FILES: &[&str] = &["config.json", "onnx/model.onnx"];
const CACHE_ENTRY: &str = "cache/models--owner--name";
const PLAIN_FOLDER: &str = "plain/owner/name";

/// The hub's reply to a HEAD request for a large file, which names the commit and redirects to a file server.
const AT_COMMIT: &str = "302 Found\r\nLocation: /storage\r\nX-Repo-Commit: c0ffee\r\nContent-Length: 0\r\n\r\n";
const WHOLE: &str = "200 OK\r\nContent-Length: 7\r\n\r\nweights";
const NOT_FOUND: &str = "404 Not Found\r\nContent-Length: 0\r\n\r\n";

pub fn register(suite: &mut Suite) {
    tests!(suite;
        a_download_goes_to_the_hugging_face_cache_and_is_then_found_offline,
        a_plain_folder_that_holds_one_of_the_files_is_completed,
        without_a_cache_a_download_goes_to_the_plain_folder,
        a_mirror_that_names_no_commit_fills_the_plain_folder,
        a_failed_download_leaves_no_file_and_the_next_try_succeeds,
    );
}

/// A hub that keeps its models under `root`, and the requests that it makes. Its server gives these `responses` in
/// order, and then stops listening.
fn mock_hub(root: &TempDir, responses: &[&'static str]) -> Outcome<(Hub, Receiver<String>)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", listener.local_addr()?);
    let (responses, (sender, requests)) = (responses.to_vec(), channel());
    thread::spawn(move || {
        for response in responses {
            let (mut stream, _) = listener.accept()?;
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
            // A test that does not look at the requests has dropped the receiver.
            let _ = sender.send(head[0].replace(" HTTP/1.1", ""));
            write!(stream, "HTTP/1.1 {response}")?;
        }
        std::io::Result::Ok(())
    });
    let hub = Hub { endpoint, plain_root: root.path().join("plain"), cache_root: Some(root.path().join("cache")) };
    Ok((hub, requests))
}

fn contents(folder: &Path) -> Outcome<Vec<String>> {
    FILES.iter().map(|file| Ok(fs::read_to_string(folder.join(file))?)).collect()
}

fn a_download_goes_to_the_hugging_face_cache_and_is_then_found_offline() -> Outcome {
    let root = tempdir()?;
    let (hub, requests) = mock_hub(&root, &[AT_COMMIT, WHOLE, WHOLE])?;
    assert_eq!(hub.find(REPOSITORY, FILES), None);
    let folder = hub.fetch(REPOSITORY, FILES).or_fail()?;
    assert_eq!(folder, root.path().join(CACHE_ENTRY).join("snapshots/c0ffee"));
    assert_eq!(contents(&folder)?, ["weights", "weights"]);
    assert_eq!(fs::read_to_string(root.path().join(CACHE_ENTRY).join("refs/main"))?, "c0ffee");
    let expected = [
        "HEAD /owner/name/resolve/main/config.json",
        "GET /owner/name/resolve/c0ffee/config.json",
        "GET /owner/name/resolve/c0ffee/onnx/model.onnx",
    ];
    assert_eq!(Vec::from_iter(requests.try_iter()), expected);

    // The server has no responses left, so any further request would fail.
    assert_eq!(hub.fetch(REPOSITORY, FILES).or_fail()?, folder);
    assert_eq!(hub.find(REPOSITORY, &["config.json", "absent.json"]), None);
    Ok(())
}

fn a_plain_folder_that_holds_one_of_the_files_is_completed() -> Outcome {
    let root = tempdir()?;
    let folder = root.path().join(PLAIN_FOLDER);
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("config.json"), "by hand")?;
    let (hub, requests) = mock_hub(&root, &[WHOLE])?;
    assert_eq!(hub.fetch(REPOSITORY, FILES).or_fail()?, folder);
    assert_eq!(contents(&folder)?, ["by hand", "weights"]);
    assert_eq!(Vec::from_iter(requests.try_iter()), ["GET /owner/name/resolve/main/onnx/model.onnx"]);
    assert_eq!(hub.find(REPOSITORY, FILES), Some(folder));
    Ok(())
}

fn without_a_cache_a_download_goes_to_the_plain_folder() -> Outcome {
    let root = tempdir()?;
    let hub = Hub { cache_root: None, ..mock_hub(&root, &[WHOLE, WHOLE])?.0 };
    assert_eq!(hub.fetch(REPOSITORY, FILES).or_fail()?, root.path().join(PLAIN_FOLDER));
    assert_eq!(contents(&root.path().join(PLAIN_FOLDER))?, ["weights", "weights"]);
    Ok(())
}

fn a_mirror_that_names_no_commit_fills_the_plain_folder() -> Outcome {
    for reply_to_head in [
        "200 OK\r\nContent-Length: 7\r\n\r\n",
        "405 Method Not Allowed\r\nContent-Length: 0\r\n\r\n",
        "200 OK\r\nX-Repo-Commit: ../elsewhere\r\nContent-Length: 7\r\n\r\n",
    ] {
        let root = tempdir()?;
        let folder = mock_hub(&root, &[reply_to_head, WHOLE, WHOLE])?.0.fetch(REPOSITORY, FILES).or_fail()?;
        assert_eq!(folder, root.path().join(PLAIN_FOLDER), "{reply_to_head}");
        assert_eq!(contents(&folder)?, ["weights", "weights"]);
    }
    Ok(())
}

fn a_failed_download_leaves_no_file_and_the_next_try_succeeds() -> Outcome {
    for response in [
        NOT_FOUND,
        "200 OK\r\nContent-Length: 99\r\n\r\nmore than seven bytes, and cut short",
        "200 OK\r\nContent-Type: text/html\r\nContent-Length: 6\r\n\r\n<html>",
    ] {
        let root = tempdir()?;
        let (hub, _) = mock_hub(&root, &[AT_COMMIT, WHOLE, response, AT_COMMIT, WHOLE])?;
        let error = hub.fetch(REPOSITORY, FILES).expect_err(response).to_string();
        assert!(error.starts_with("cannot download http://") && error.contains("onnx/model.onnx to "), "{error}");
        let entry = root.path().join(CACHE_ENTRY);
        assert!(!entry.join("snapshots/c0ffee/onnx/model.onnx").exists() && !entry.join("refs/main").exists());

        let folder = hub.fetch(REPOSITORY, FILES).or_fail()?;
        assert_eq!(contents(&folder)?, ["weights", "weights"]);
        assert_eq!(fs::read_dir(folder.join("onnx"))?.count(), 1);
    }
    Ok(())
}
