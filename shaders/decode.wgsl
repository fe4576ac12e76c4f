// Attention for a few queries, as in decoding, where a tile of queries would be nearly all padding.
//
// A workgroup takes one query and one part of the keys, so that a long cache keeps a whole GPU busy. Its teams take
// turns, four keys at a time, and each keeps an online softmax of its own until the end. A team's members lie along a
// head, so they load adjacent vectors. The prelude gives GROUP, and all that `attention.wgsl` and `teams.wgsl` need.

alias Partial = vec4<T>;

fn combine(a: Partial, b: Partial, how: u32) -> Partial {
    return a + b;
}

// The columns that a team reaches with one vector each.
const SWEEP = 4u * TEAM;

// This member's share of the query's products with the four keys from `key` on.
fn key_products(job: Job, rank: u32, key: u32) -> vec4<T> {
    var products = vec4<T>();
    for (var start = 0u; start < params.q.len; start += SWEEP) {
        let inner = start + 4u * rank;
        products += plus_row_product(vec4<T>(), left_four(job, 0u, inner), right_block(job, key, inner));
    }
    return products;
}

fn value_four(job: Job, key: u32, column: u32) -> vec4<T> {
    let four = four_at(params.v, job.starts.z, column, key, false);
    return load4_v(four.at, four.step, four.count);
}

fn weighted_values(job: Job, key: u32, column: u32, shares: vec4<T>) -> vec4<T> {
    let rows = Block(value_four(job, key, column), value_four(job, key + 1u, column), value_four(job, key + 2u, column), value_four(job, key + 3u, column));
    return seen_values(job, job.query, key, shares, rows);
}

// The sum over the members of this rank in every team.
fn sum_over_teams(me: Member, value: vec4<T>) -> vec4<T> {
    team_values[me.local] = value;
    workgroupBarrier();
    var sum = vec4<T>();
    for (var at = me.rank; at < GROUP; at += TEAM) {
        sum += team_values[at];
    }
    workgroupBarrier();
    return sum;
}

var<workgroup> teams_greatest: array<T, TEAMS>;

@compute @workgroup_size(GROUP)
fn attention_decode(group: Workgroup, who: Invocation) {
    let local = local_index(group, who);
    let me = Member(local, local / TEAM, true, local % TEAM);
    let index = params.first_group + group.id.x;
    let column_groups = (params.v.count + BLOCKS * SWEEP - 1u) / (BLOCKS * SWEEP);
    let column = index % column_groups * BLOCKS * SWEEP + 4u * me.rank;
    // Of the results of all parts.
    let row = index / column_groups;
    let matrix = row / params.q.count;
    let job = Job(locate(0u, matrix % params.matrices), row % params.q.count, 0u);
    let first = matrix / params.matrices * params.part_len;
    let end = min(first + params.part_len, keys_seen(job.query));

    var results = Block();
    var greatest = -infinity();
    var sum = T();
    for (var start = first; start < end; start += 4u * TEAMS) {
        let key = start + 4u * me.team;
        let scores = masked_four(job, job.query, key, team_total(group, me, key_products(job, me.rank, key), 0u));
        let before = greatest;
        greatest = maximum_float(before, maximum_float(maximum_float(scores.x, scores.y), maximum_float(scores.z, scores.w)));
        let fade = weight(before, greatest);
        let fresh = weights(scores, vec4(greatest));
        sum = sum * fade + ((fresh.x + fresh.y) + (fresh.z + fresh.w));
        results[0] = results[0] * fade + weighted_values(job, key, column, fresh);
        if BLOCKS > 1u {
            results[1] = results[1] * fade + weighted_values(job, key, column + SWEEP, fresh);
        }
        if BLOCKS > 2u {
            results[2] = results[2] * fade + weighted_values(job, key, column + 2u * SWEEP, fresh);
            results[3] = results[3] * fade + weighted_values(job, key, column + 3u * SWEEP, fresh);
        }
    }

    if me.rank == 0u {
        teams_greatest[me.team] = greatest;
    }
    workgroupBarrier();
    var overall = greatest;
    for (var team = 0u; team < TEAMS; team++) {
        overall = maximum_float(overall, teams_greatest[team]);
    }
    let share = weight(greatest, overall);
    let total = sum_over_teams(me, vec4(sum * share)).x;
    for (var block = 0u; block < BLOCKS; block++) {
        let four = sum_over_teams(me, results[0] * share);
        if me.team == 0u {
            emit_four(row, column + block * SWEEP, four, total);
        }
        results = Block(results[1], results[2], results[3], results[0]);
    }
    if (column == 0u) & (me.team == 0u) {
        record(row, overall, total);
    }
}
