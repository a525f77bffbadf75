const [search, statusFilter, variantFilter, shown] = ["search", "status", "variant", "shown"].map((id) =>
  document.getElementById(id),
);
const tasks = [...document.querySelectorAll(".task")].map((node) => [node, node.textContent.toLowerCase()]);

function filter() {
  const wanted = search.value.toLowerCase();
  const allows = (control, value) => !control.value || control.value === value;
  for (const [node, text] of tasks) {
    const { status, variant } = node.dataset;
    node.hidden = !(text.includes(wanted) && allows(statusFilter, status) && allows(variantFilter, variant));
  }
  shown.textContent = tasks.filter(([node]) => !node.hidden).length.toLocaleString("en");
}

for (const control of [search, statusFilter, variantFilter]) control.addEventListener("input", filter);
