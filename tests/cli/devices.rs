//! Tests `wgtensor devices`: the rows of its table, its JSON, and the mark on the default device.

use serde_json::json;
use test_support::machine::Machine;
use test_support::{Outcome, Suite, tests};

use crate::binary::{RunCommand, assert_says, keys};

pub fn register(suite: &mut Suite) {
    tests!(suite;
        with_no_driver_the_cpu_is_listed_alone,
        json_describes_a_software_adapter_and_a_gpu,
        the_table_groups_a_cards_apis_under_its_index_and_marks_the_default,
        a_variable_that_leaves_no_default_is_named_and_the_table_still_printed,
        control_characters_in_a_name_never_reach_the_terminal,
    );
}

/// For each row of the table, the text before the NAME column: the default's mark, the index and the selector.
fn first_columns(table: &str) -> Vec<&str> {
    let width = table.find("NAME").expect("the headings come first");
    table.lines().skip(1).map(|row| row[..width].trim_end()).collect()
}

fn with_no_driver_the_cpu_is_listed_alone() -> Outcome {
    let printed = Machine::NO_DRIVER.wgtensor(["--json", "devices"])?.exits_with(0)?;
    assert_eq!(printed.stderr, "");
    let listed = printed.json()?;
    let [cpu] = &listed["devices"].as_array().unwrap()[..] else { panic!("{listed}") };
    assert_eq!(keys(cpu), "api driver id index kind memory name selector");
    assert_eq!(["selector", "id", "api", "kind"].map(|key| &cpu[key]), [&json!("cpu"); 4]);
    assert!(cpu["index"].is_null());
    assert_eq!(first_columns(&Machine::NO_DRIVER.wgtensor(["devices"])?.stdout), ["*    -  cpu"]);
    Ok(())
}

fn json_describes_a_software_adapter_and_a_gpu() -> Outcome {
    let machine = Machine::LAVAPIPE.with_cuda()?.with("MOCK_DEVICES", "name=RTX,memory=1048576");
    let listed = &machine.wgtensor(["devices", "--json"])?.exits_with(0)?.json()?["devices"];
    let gpu = json!({
        "index": 0, "selector": "cuda:0", "id": "cuda/rtx@0000:01:00.0", "name": "RTX",
        "api": "cuda", "kind": "discrete", "driver": "NVIDIA CUDA 13.0", "memory": 1048576,
    });
    assert_eq!(listed[0], gpu);
    assert_eq!(json!(["index", "api", "kind"].map(|key| &listed[1][key])), json!([null, "vulkan", "software"]));
    Ok(())
}

fn the_table_groups_a_cards_apis_under_its_index_and_marks_the_default() -> Outcome {
    let machine = Machine::with_nvidia_cards_on(&[2, 1]).with_cuda()?.with("MOCK_DEVICES", "2");
    let table = machine.wgtensor(["devices"])?.exits_with(0)?.stdout;
    let rows = ["*    0  cuda:0", "        vulkan:0", "     1  cuda:1", "        vulkan:1", "     -  cpu"];
    assert_eq!(first_columns(&table), rows);
    let kind_at = table.find("KIND").unwrap();
    assert!(table.lines().skip(1).take(4).all(|row| row[kind_at..].starts_with("discrete")), "{table}");

    let table = machine.with("WGTENSOR_DEVICE", "vulkan:1").wgtensor(["devices"])?.exits_with(0)?.stdout;
    let marked: Vec<_> = first_columns(&table).into_iter().filter(|row| row.starts_with('*')).collect();
    assert_eq!(marked, ["*       vulkan:1"]);
    Ok(())
}

fn a_variable_that_leaves_no_default_is_named_and_the_table_still_printed() -> Outcome {
    let printed = Machine::LAVAPIPE.with("WGTENSOR_DEVICE", "vulcan").wgtensor(["devices"])?.exits_with(0)?;
    assert_says(&printed.stderr, &["no default", "WGTENSOR_DEVICE", "vulcan"]);
    assert_eq!(first_columns(&printed.stdout), ["    -  vulkan:0", "    -  cpu"]);
    Ok(())
}

fn control_characters_in_a_name_never_reach_the_terminal() -> Outcome {
    let name = "A\u{1b}[2J\u{9b}B\r\u{202e}C";
    let machine = Machine::NO_DRIVER.with_cuda()?.with("MOCK_DEVICES", format!("name={name}"));
    let machine = machine.with("RUST_LOG", "wgtensor=debug");
    for arguments in [&["devices"][..], &["doctor"], &["devices", "--json"], &["run", "absent.onnx", "-d", "cuda:1"]] {
        let printed = machine.wgtensor(arguments)?;
        assert!(!(printed.stdout + &printed.stderr).contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']), "{arguments:?}");
    }
    assert_says(&machine.wgtensor(["devices"])?.stdout, &[r"A\u{1b}[2J\u{9b}B\r\u{202e}C"]);
    assert_eq!(machine.wgtensor(["devices", "--json"])?.json()?["devices"][0]["name"], name);
    Ok(())
}
