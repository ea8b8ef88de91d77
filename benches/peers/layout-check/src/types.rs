//! The types and fields to compare. `ours = theirs` gives the name in `rdma-sys` where it differs.

use std::mem::offset_of;

use crate::layout::{Field, Pair, field_sizes};
use crate::sys;

macro_rules! field {
    ($ours:ty, $theirs:ty, $name:ident) => {
        field!($ours, $theirs, $name = $name)
    };
    ($ours:ty, $theirs:ty, $name:ident = $their_name:ident) => {
        Field {
            name: stringify!($name),
            offset: [offset_of!($ours, $name), offset_of!($theirs, $their_name)],
            size: field_sizes(
                |ours: &$ours| &raw const ours.$name,
                |theirs: &$theirs| &raw const theirs.$their_name,
            ),
        }
    };
}

macro_rules! pair {
    ($name:ident $fields:tt) => {
        pair!($name = $name $fields)
    };
    ($name:ident = $their_name:ident { $($field:ident $(= $their_field:ident)?),* $(,)? }) => {
        Pair {
            name: stringify!($name),
            size: [size_of::<sys::$name>(), size_of::<rdma_sys::$their_name>()],
            align: [align_of::<sys::$name>(), align_of::<rdma_sys::$their_name>()],
            fields: vec![$(field!(sys::$name, rdma_sys::$their_name, $field $(= $their_field)?)),*],
        }
    };
}

macro_rules! pairs {
    ($($name:ident $(= $their_name:ident)? { $($fields:tt)* })*) => {
        vec![$(pair!($name $(= $their_name)? { $($fields)* })),*]
    };
}

pub fn pairs() -> Vec<Pair> {
    pairs! {
        ibv_gid { raw, global }
        ibv_gid__bindgen_ty_1 = ibv_gid_global_t { subnet_prefix, interface_id }
        ibv_device_attr {
            fw_ver, node_guid, sys_image_guid, max_mr_size, page_size_cap, vendor_id, vendor_part_id, hw_ver, max_qp,
            max_qp_wr, device_cap_flags, max_sge, max_sge_rd, max_cq, max_cqe, max_mr, max_pd, max_qp_rd_atom,
            max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom, max_ee_init_rd_atom, atomic_cap, max_ee, max_rdd,
            max_mw, max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp, max_mcast_qp_attach, max_total_mcast_qp_attach,
            max_ah, max_fmr, max_map_per_fmr, max_srq, max_srq_wr, max_srq_sge, max_pkeys, local_ca_ack_delay,
            phys_port_cnt,
        }
        ibv_port_attr {
            state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr,
            pkey_tbl_len, lid, sm_lid, lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width,
            active_speed, phys_state, link_layer, flags, port_cap_flags2,
        }
        ibv_wc {
            wr_id, status, opcode, vendor_err, byte_len, __bindgen_anon_1 = imm_data_invalidated_rkey_union, qp_num,
            src_qp, wc_flags, pkey_index, slid, sl, dlid_path_bits,
        }
        ibv_wc__bindgen_ty_1 = imm_data_invalidated_rkey_union_t { imm_data, invalidated_rkey }
        ibv_mw_bind_info { mr, addr, length, mw_access_flags }
        ibv_pd { context, handle }
        ibv_mr { context, pd, addr, length, handle, lkey, rkey }
        ibv_mw { context, pd, rkey, handle, type_ }
        ibv_global_route { dgid, flow_label, sgid_index, hop_limit, traffic_class }
        ibv_ah_attr { grh, dlid, sl, src_path_bits, static_rate, is_global, port_num }
        ibv_qp_cap { max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data }
        ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all }
        ibv_qp_attr {
            qp_state, cur_qp_state, path_mtu, path_mig_state, qkey, rq_psn, sq_psn, dest_qp_num, qp_access_flags, cap,
            ah_attr, alt_ah_attr, pkey_index, alt_pkey_index, en_sqd_async_notify, sq_draining, max_rd_atomic,
            max_dest_rd_atomic, min_rnr_timer, port_num, timeout, retry_cnt, rnr_retry, alt_port_num, alt_timeout,
            rate_limit,
        }
        ibv_sge { addr, length, lkey }
        ibv_send_wr {
            wr_id, next, sg_list, num_sge, opcode, send_flags, __bindgen_anon_1 = imm_data_invalidated_rkey_union, wr,
            qp_type, __bindgen_anon_2 = bind_mw_tso_union,
        }
        ibv_send_wr__bindgen_ty_1 = imm_data_invalidated_rkey_union_t { imm_data, invalidate_rkey = invalidated_rkey }
        ibv_send_wr__bindgen_ty_2 = wr_t { rdma, atomic, ud }
        ibv_send_wr__bindgen_ty_2__bindgen_ty_1 = rdma_t { remote_addr, rkey }
        ibv_send_wr__bindgen_ty_2__bindgen_ty_2 = atomic_t { remote_addr, compare_add, swap, rkey }
        ibv_send_wr__bindgen_ty_2__bindgen_ty_3 = ud_t { ah, remote_qpn, remote_qkey }
        ibv_send_wr__bindgen_ty_3 = qp_type_t { xrc }
        ibv_send_wr__bindgen_ty_3__bindgen_ty_1 = xrc_t { remote_srqn }
        ibv_send_wr__bindgen_ty_4 = bind_mw_tso_union_t { bind_mw, tso }
        ibv_send_wr__bindgen_ty_4__bindgen_ty_1 = bind_mw_t { mw, rkey, bind_info }
        ibv_send_wr__bindgen_ty_4__bindgen_ty_2 = tso_t { hdr, hdr_sz, mss }
        ibv_recv_wr { wr_id, next, sg_list, num_sge }
        ibv_mw_bind { wr_id, send_flags, bind_info }
        ibv_srq { context, srq_context, pd, handle, mutex, cond, events_completed }
        ibv_qp {
            context, qp_context, pd, send_cq, recv_cq, srq, handle, qp_num, state, qp_type, mutex, cond,
            events_completed,
        }
        ibv_comp_channel { context, fd, refcnt }
        ibv_cq { context, channel, cq_context, handle, cqe, mutex, cond, comp_events_completed, async_events_completed }
        ibv_ah { context, pd, handle }
        ibv_device { node_type, transport_type, name, dev_name, dev_path, ibdev_path }
        ibv_context_ops { alloc_mw, bind_mw, dealloc_mw, poll_cq, req_notify_cq, post_srq_recv, post_send, post_recv }
        ibv_context { device, ops, cmd_fd, async_fd, num_comp_vectors, mutex, abi_compat }
        ibv_sa_path_rec {
            dgid, sgid, dlid, slid, raw_traffic, flow_label, hop_limit, traffic_class, reversible, numb_path, pkey, sl,
            mtu_selector, mtu, rate_selector, rate, packet_life_time_selector, packet_life_time, preference,
        }
        rdma_ib_addr { sgid, dgid, pkey }
        rdma_addr { __bindgen_anon_1 = src_addr_union, __bindgen_anon_2 = dst_addr_union, addr }
        rdma_addr__bindgen_ty_1 = src_addr_union_t { src_addr, src_sin, src_sin6, src_storage }
        rdma_addr__bindgen_ty_2 = dst_addr_union_t { dst_addr, dst_sin, dst_sin6, dst_storage }
        rdma_addr__bindgen_ty_3 = addr_union_t { ibaddr }
        rdma_route { addr, path_rec, num_paths }
        rdma_event_channel { fd }
        rdma_cm_id {
            verbs, channel, context, qp, route, ps, port_num, event, send_cq_channel, send_cq, recv_cq_channel, recv_cq,
            srq, pd, qp_type,
        }
        rdma_conn_param {
            private_data, private_data_len, responder_resources, initiator_depth, flow_control, retry_count,
            rnr_retry_count, srq, qp_num,
        }
        rdma_ud_param { private_data, private_data_len, ah_attr, qp_num, qkey }
        rdma_cm_event { id, listen_id, event, status, param }
        rdma_cm_event__bindgen_ty_1 = param_t { conn, ud }
    }
}
