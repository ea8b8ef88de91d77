//! Compares two declarations of one C type, and finds the declarations that nothing compares.

/// One type as both sets of bindings declare it. In each array coverb's value comes first.
pub struct Pair {
    pub name: &'static str,
    pub size: [usize; 2],
    pub align: [usize; 2],
    pub fields: Vec<Field>,
}

pub struct Field {
    pub name: &'static str,
    pub offset: [usize; 2],
    /// Unknown for the members of a union that bindgen spells with empty markers.
    pub size: Option<[usize; 2]>,
}

impl Pair {
    pub fn differences(&self) -> Vec<String> {
        let mut values = vec![("size".to_owned(), self.size), ("alignment".to_owned(), self.align)];
        for field in &self.fields {
            values.push((format!("offset of {}", field.name), field.offset));
            values.extend(field.size.map(|size| (format!("size of {}", field.name), size)));
        }
        values.retain(|(_, [ours, theirs])| ours != theirs);
        let describe = |(what, [ours, theirs]): (_, [_; 2])| {
            format!("{}: {what} is {ours}, but {theirs} in rdma-sys", self.name)
        };
        values.into_iter().map(describe).collect()
    }
}

/// The sizes of the two fields that a pair of accessors reach. Neither is called.
pub fn field_sizes<A, B, X, Y>(_: fn(&A) -> *const X, _: fn(&B) -> *const Y) -> Option<[usize; 2]> {
    (size_of::<X>() > 0).then_some([size_of::<X>(), size_of::<Y>()])
}

/// Names the verbs types and fields in bindgen's output that `pairs` leaves out. Those that start with one
/// underscore are placeholders, private to the C library.
pub fn unchecked(source: &str, pairs: &[Pair]) -> Vec<String> {
    let mut faults = Vec::new();
    let mut current: Option<&Pair> = None;
    for line in source.lines() {
        if let Some(rest) =
            line.strip_prefix("pub struct ").or_else(|| line.strip_prefix("pub union "))
        {
            let name = rest.trim_end_matches(" {");
            current = pairs.iter().find(|pair| pair.name == name);
            if current.is_none() && (name.starts_with("ibv_") || name.starts_with("rdma_")) {
                faults.push(format!("{name} is not checked"));
            }
        } else if line == "}" {
            current = None;
        } else if let Some(pair) = current
            && let Some((name, _)) =
                line.strip_prefix("    pub ").and_then(|rest| rest.split_once(':'))
        {
            let placeholder =
                name == "bindgen_union_field" || name.starts_with('_') && !name.starts_with("__");
            if !placeholder && !pair.fields.iter().any(|field| field.name == name) {
                faults.push(format!("{}.{name} is not checked", pair.name));
            }
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pair(offset: [usize; 2]) -> Pair {
        let fields = vec![Field { name: "addr", offset, size: Some([8, 8]) }];
        Pair { name: "ibv_sge", size: [16, 16], align: [8, 8], fields }
    }

    #[test]
    fn moved_field_is_named() {
        assert!(pair([0, 0]).differences().is_empty());
        assert_eq!(pair([0, 8]).differences(), ["ibv_sge: offset of addr is 0, but 8 in rdma-sys"]);
    }

    #[test]
    fn unlisted_types_and_fields_are_named() {
        let source = "pub struct ibv_sge {\n    pub addr: u64,\n    pub lkey: u32,\n}\npub union ibv_gid {\n}\n";
        assert_eq!(
            unchecked(source, &[pair([0, 0])]),
            ["ibv_sge.lkey is not checked", "ibv_gid is not checked"]
        );
    }
}
