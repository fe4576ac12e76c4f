// Attention for a few queries, as in decoding, where a tile of queries would be nearly all padding.
//
// A workgroup takes one query and one split of the keys, so that a long KV cache keeps a whole GPU busy. Its teams take
// four keys each in turn. Each team keeps its own online softmax, and the teams are merged at the end. A team's members
// are spread along the head's axis, so they load adjacent vectors.
//
// The prelude gives GROUP, and all that `attention.wgsl` and `teams.wgsl` need.

alias Partial = vec4<T>;

fn combine(a: Partial, b: Partial, mode: u32) -> Partial {
    return a + b;
}

// The columns that a team covers when each member loads one vec4.
const TEAM_COLUMNS = 4u * TEAM;

// This member's share of the query's products with the four keys from `key` on.
fn key_products(origin: TileOrigin, rank: u32, key: u32) -> vec4<T> {
    var products = vec4<T>();
    for (var start = 0u; start < params.q.len; start += TEAM_COLUMNS) {
        let inner = start + 4u * rank;
        products += plus_row_product(vec4<T>(), left_vec4(origin, 0u, inner), right_block(origin, key, inner));
    }
    return products;
}

fn value_vec4(origin: TileOrigin, key: u32, column: u32) -> vec4<T> {
    let address = vec4_address(params.v, origin.starts.z, column, key, false);
    return load4_v(address.at, address.stride, address.count);
}

fn weighted_values(origin: TileOrigin, key: u32, column: u32, shares: vec4<T>) -> vec4<T> {
    let rows = Block(value_vec4(origin, key, column), value_vec4(origin, key + 1u, column), value_vec4(origin, key + 2u, column), value_vec4(origin, key + 3u, column));
    return seen_values(origin, origin.query, key, shares, rows);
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

var<workgroup> team_maxima: array<T, TEAMS>;

@compute @workgroup_size(GROUP)
fn attention_decode(group: Workgroup, invocation: Invocation) {
    let local = local_index(group, invocation);
    let me = Member(local, local / TEAM, true, local % TEAM);
    let index = params.first_group + group.id.x;
    let column_groups = (params.v.count + BLOCKS * TEAM_COLUMNS - 1u) / (BLOCKS * TEAM_COLUMNS);
    let column = index % column_groups * BLOCKS * TEAM_COLUMNS + 4u * me.rank;
    // The row of the output, in which the splits' results follow one another.
    let row = index / column_groups;
    let matrix = row / params.q.count;
    let origin = TileOrigin(locate(0u, matrix % params.matrices), row % params.q.count, 0u);
    let first = matrix / params.matrices * params.split_len;
    let end = min(first + params.split_len, keys_seen(origin.query));

    var results = Block();
    var row_max = -infinity();
    var sum = T();
    for (var start = first; start < end; start += 4u * TEAMS) {
        let key = start + 4u * me.team;
        let scores = masked_vec4(origin, origin.query, key, team_total(group, me, key_products(origin, me.rank, key), 0u));
        let before = row_max;
        row_max = maximum_float(before, maximum_float(maximum_float(scores.x, scores.y), maximum_float(scores.z, scores.w)));
        let rescale = weight(before, row_max);
        let new_weights = weights(scores, vec4(row_max));
        sum = sum * rescale + ((new_weights.x + new_weights.y) + (new_weights.z + new_weights.w));
        results[0] = results[0] * rescale + weighted_values(origin, key, column, new_weights);
        if BLOCKS > 1u {
            results[1] = results[1] * rescale + weighted_values(origin, key, column + TEAM_COLUMNS, new_weights);
        }
        if BLOCKS > 2u {
            results[2] = results[2] * rescale + weighted_values(origin, key, column + 2u * TEAM_COLUMNS, new_weights);
            results[3] = results[3] * rescale + weighted_values(origin, key, column + 3u * TEAM_COLUMNS, new_weights);
        }
    }

    if me.rank == 0u {
        team_maxima[me.team] = row_max;
    }
    workgroupBarrier();
    var overall = row_max;
    for (var team = 0u; team < TEAMS; team++) {
        overall = maximum_float(overall, team_maxima[team]);
    }
    let share = weight(row_max, overall);
    let total = sum_over_teams(me, vec4(sum * share)).x;
    for (var block = 0u; block < BLOCKS; block++) {
        let elements = sum_over_teams(me, results[0] * share);
        if me.team == 0u {
            emit_vec4(row, column + block * TEAM_COLUMNS, elements, total);
        }
        results = Block(results[1], results[2], results[3], results[0]);
    }
    if (column == 0u) & (me.team == 0u) {
        record(row, overall, total);
    }
}
