use crate::support::{holds, places, run, serve};

pub fn shows_each_format(place: &str) {
    let (_server, address) = serve(&format!("{place} --stats"));
    run(&format!("call {address} 2 --data hello")).ok();
    run(&format!("call {address} 3")).fails(1, "offset");
    let json = run(&format!("stats {address} --json")).json().remove(0);
    assert_eq!([&json["rpcs"][1]["calls"], &json["rpcs"][2]["errors"]], [1, 1]);
    let buckets = json["rpcs"][1]["latency_buckets"].as_array().unwrap();
    assert_eq!(buckets[0]["max_ns"], 128);
    assert_eq!(buckets[30], serde_json::json!({"max_ns": null, "count": 0}));
    let text = run(&format!("stats {address} --prometheus")).ok();
    holds(&text, "coverb_rpc_errors_total{id=\"3\"} 1\n");
    holds(&text, "coverb_rpc_latency_seconds_bucket{id=\"2\",le=\"+Inf\"} 1\n");
    holds(&run(&format!("stats {address}")).ok(), "live handlers");
}

#[test]
fn a_server_that_opts_in_shows_its_counters_in_each_format() {
    places().iter().for_each(|place| shows_each_format(place));
}

#[test]
fn a_server_that_does_not_opt_in_shows_nothing() {
    let (_server, address) = serve(&places()[0]);
    run(&format!("stats {address}")).fails(1, "serve_stats");
}
