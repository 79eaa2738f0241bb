# Writes r_fieldwork.csv, which test_fieldwork.py compares with. From the checkout:
#   python -m tests.weighting.test_fieldwork FOLDER
#   Rscript tests/weighting/r_fieldwork.R FOLDER > tests/weighting/r_fieldwork.csv
suppressMessages(library(survey))
options(warn = 2)  # A failure to converge is only a warning.
folder <- commandArgs(TRUE)[1]
read <- function(name) read.csv(file.path(folder, name), na.strings = "", stringsAsFactors = TRUE)
d <- read("sample.csv")
put <- function(name, values) cat(name, ",", paste(sprintf("%.9g", values), collapse = " "), "\n", sep = "")
cat("# ", R.version.string, ", survey ", format(packageVersion("survey")), "\n", sep = "")

# The columns of the design, as docs/weights.md defines them.
zero <- function(x) ifelse(is.na(x), 0, x)
size <- ave(d$w, d$home, FUN = length)
d <- transform(
  d, male = sex == "m", college = zero((edu == "college") - 0.3), none = zero((edu == "none") - 0.25),
  extra = zero(hours - 31), own = (tenure == "own") / size, rent = (tenure == "rent") / size
)
d$owners <- 0.4 * d$own - 0.6 * d$rent
known <- c(5000, maleTRUE = 2400, college = 0, none = 0, extra = 0, own = 950, rent = 950, owners = 0, income = 1.35e8)
names(known)[1] <- "(Intercept)"
fit <- function(design, formula, calfun = "raking", ...) {
  population <- known[colnames(model.matrix(formula, design$variables))]
  calibrate(design, formula, population, calfun = calfun, epsilon = 1e-11, maxit = 5000, ...)
}
gaps <- ~ male + college + none
plain <- svydesign(~home, weights = ~w, data = d)
for (method in c("raking", "linear", "logit")) {
  bounds <- if (method == "logit") c(0.3, 3) else c(-Inf, Inf)
  own <- function(...) weights(fit(plain, ..., calfun = method, bounds = bounds))
  put(paste("missing", method), own(~ male + college + none + extra))
  put(paste("households", method), own(~ male + college + none + own + rent, aggregate.stage = 1))
}
put("household shares", weights(fit(plain, ~ male + owners, aggregate.stage = 1)))
for (method in c("raking", "linear")) {
  put(paste("weight bounds", method), weights(fit(plain, gaps, method, bounds = c(20, 50), bounds.const = TRUE)))
}
put("both bounds", weights(fit(plain, gaps, bounds = list(lower = pmax(0.5, 20 / d$w), upper = pmin(3.5, 50 / d$w)))))

# Each line has the means, their errors, the totals and theirs: overall, and then by region.
estimates <- function(name, design) {
  for (variable in c("hours", "vote")) {
    parts <- c(list(design), lapply(levels(d$region), function(r) subset(design, region == r)))
    put(paste(name, variable), unlist(lapply(parts, function(part) {
      mean <- svymean(reformulate(variable), part, na.rm = TRUE)
      total <- svytotal(reformulate(variable), part, na.rm = TRUE)
      rbind(coef(mean), SE(mean), coef(total), SE(total))
    })))
  }
}
clusters <- svydesign(~psu, strata = ~area, weights = ~w, data = d, nest = TRUE)
jackknife <- as.svrepdesign(clusters, type = "JKn", mse = TRUE, compress = FALSE)
estimates("jackknife", fit(jackknife, gaps, compress = FALSE))
estimates("numeric", fit(jackknife, ~ male + income, "linear", compress = FALSE))
estimates("households", fit(jackknife, ~ male + own + rent, aggregate.index = ~home, compress = FALSE))
estimates("bounded", fit(jackknife, gaps, bounds = list(lower = 15 / d$w, upper = 56 / d$w), compress = FALSE))
estimates("rows", fit(as.svrepdesign(svydesign(~1, weights = ~w, data = d), type = "JK1", mse = TRUE), gaps, compress = FALSE))
given <- svrepdesign(
  data = d, weights = ~w, repweights = "^m_", type = "other", scale = 4 / 8, rscales = 1, mse = TRUE,
  combined.weights = FALSE
)
estimates("given", fit(given, gaps, compress = FALSE))

# The weights that distcal wrote, handed over as docs/weights.md shows.
written <- read("bootstrap.csv")
estimates("bootstrap", svrepdesign(
  data = written, weights = ~calibrated_weight, repweights = "calibrated_rep_", type = "other",
  scale = 1, rscales = scan(file.path(folder, "scales.txt"), quiet = TRUE), mse = TRUE
))
