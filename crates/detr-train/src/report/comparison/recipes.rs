//! The keys in which recipes differ.

use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};
use toml::{Table, Value};

/// A key whose value differs between two recipes. A value is `None` where the recipe lacks the key.
#[derive(Serialize)]
pub struct RecipeDifference<'a> {
    key: String,
    a: Option<&'a Value>,
    b: Option<&'a Value>,
}

/// Returns the keys in which `a` and `b` differ, in alphabetical order.
pub fn list_recipe_differences<'a>(a: &'a Table, b: &'a Table) -> Vec<RecipeDifference<'a>> {
    let rows = list_differing_values(&[a, b]).into_iter();
    rows.map(|(key, values)| RecipeDifference { key, a: values[0], b: values[1] }).collect()
}

/// Returns each dotted key whose value is not the same in all `recipes`, with its value in each.
pub fn list_differing_values<'a>(recipes: &[&'a Table]) -> Vec<(String, Vec<Option<&'a Value>>)> {
    let recipes: Vec<_> = recipes.iter().map(|recipe| flatten_table(recipe)).collect();
    let keys: BTreeSet<_> = recipes.iter().flat_map(BTreeMap::keys).collect();
    let rows = keys.into_iter().map(|key| {
        (key.clone(), Vec::from_iter(recipes.iter().map(|recipe| recipe.get(key).copied())))
    });
    rows.filter(|(_, values)| values.iter().any(|value| *value != values[0])).collect()
}

/// Returns the values of `table` that are not tables, by dotted key.
fn flatten_table(table: &Table) -> BTreeMap<String, &Value> {
    let mut leaves = BTreeMap::new();
    for (name, value) in table {
        match value {
            Value::Table(inner) => leaves.extend(
                flatten_table(inner).into_iter().map(|(key, leaf)| (format!("{name}.{key}"), leaf)),
            ),
            _ => drop(leaves.insert(name.clone(), value)),
        }
    }
    leaves
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn lists_changed_added_and_removed_keys() {
        let a = "seed = 1\nbetas = [1, 2]\nloss.l1.weight = 5.0\nsame.key = true".parse().unwrap();
        let b = "same.key = true\nseed = 2\nbetas = [1, 3]\nmodel.kind = 'x'".parse().unwrap();
        let expected = json!([
            { "key": "betas", "a": [1, 2], "b": [1, 3] },
            { "key": "loss.l1.weight", "a": 5.0, "b": null },
            { "key": "model.kind", "a": null, "b": "x" },
            { "key": "seed", "a": 1, "b": 2 },
        ]);
        assert_eq!(json!(list_recipe_differences(&a, &b)), expected);
        assert!(list_recipe_differences(&a, &a).is_empty());
    }
}
